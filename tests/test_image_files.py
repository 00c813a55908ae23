"""Images as people save them, and URLs that lead where they must not."""

import asyncio
import socket

import numpy as np
import pytest
from image_host import ImageHost
from PIL import Image
from tiny_vision import noise, saved

from paceline.api.text import downloads
from paceline.models.vision.pixels import read_pixels, read_size

UPRIGHT = noise(3, 2).resize((96, 64), Image.NEAREST)
GREY = UPRIGHT.convert("L")
MARKS = GREY.point(lambda level: 255 * (level > 128))


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 8
    return saved(UPRIGHT.transpose(Image.ROTATE_270), kind, exif=exif, quality=100)


def black_on_clear():
    image = Image.new("RGBA", MARKS.size, "black")
    image.putalpha(MARKS.point(lambda level: 255 - level))
    return image


FILES = {
    **{
        f"{kind} with EXIF orientation 8": (turned(kind), UPRIGHT)
        for kind in ("JPEG", "PNG", "WEBP")
    },
    "black marks on a transparent PNG": (saved(black_on_clear()), MARKS),
    "a transparent palette": (saved(black_on_clear(), "GIF"), MARKS),
    "damaged EXIF data": (saved(UPRIGHT, exif=b"Exif\0\0junk"), UPRIGHT),
    "CMYK": (saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100), UPRIGHT),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
    "1 bit": (saved(MARKS.convert("1"), "BMP"), MARKS),
    "AVIF": (saved(UPRIGHT, "AVIF", quality=100), UPRIGHT),
    "an animation": (saved(UPRIGHT, "GIF", save_all=True, append_images=[MARKS]), UPRIGHT),
}


@pytest.mark.parametrize("name", FILES)
def test_the_model_sees_it_upright_on_white_and_in_rgb(name):
    file, shown = FILES[name]
    seen = np.asarray(read_pixels(file, is_small=False), float)
    assert np.abs(seen - np.asarray(shown.convert("RGB"))).mean() < 4
    assert read_size(file, is_small=False) == shown.size


def test_low_detail_shrinks_it():
    file = saved(Image.new("L", (2048, 1003)))
    assert read_pixels(file, is_small=True).size == read_size(file, is_small=True) == (512, 251)


@pytest.mark.parametrize(
    "address",
    "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 "  # noqa: SIM905
    ":: ::1 fe80::1%lo fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 "
    "64:ff9b:1::1 2002:a00:1::".split(),
)
def test_an_address_is_not_public(address):
    assert not downloads.is_public(address)


def test_public_addresses():
    assert all(map(downloads.is_public, ["9.9.9.9", "2620:fe::fe", "64:ff9b::909:909"]))


@pytest.fixture(scope="module")
def host():
    with ImageHost() as server:
        yield server


def fetch(url, allowed=()):
    return asyncio.run(downloads.download(url, allowed, lambda size: None))


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "2130706433", "pictures.test"])
def test_by_default_no_name_or_number_reaches_loopback(host, name, monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", host.port))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    host.asked.clear()
    with pytest.raises(downloads.DownloadError, match=r"private address|canonical"):
        fetch(f"http://{name}:{host.port}/image")
    assert not host.asked


def test_a_redirect_is_checked_like_the_first_url(host, monkeypatch):
    with ImageHost("127.0.0.2") as public:
        monkeypatch.setattr(downloads, "is_public", lambda address: address == "127.0.0.2")
        assert fetch(f"{public.url}/redirect?/image") == public.file
        host.asked.clear()
        for target, cause in [
            (f"{host.url}/image", "private address"),
            ("file:///none", "only data"),
        ]:
            with pytest.raises(downloads.DownloadError, match=cause):
                fetch(f"{public.url}/redirect?{target}")
        with pytest.raises(downloads.DownloadError, match="not one of"):
            fetch(f"{public.url}/redirect?{host.url}/image", ["127.0.0.2"])
        assert not host.asked


@pytest.mark.parametrize(
    ("path", "cause"), [("/loop", "over 5 redirects"), ("/missing", "404"), ("/drip", "took over")]
)
def test_a_bad_server(host, path, cause, monkeypatch):
    monkeypatch.setattr(downloads, "SECONDS", 1)
    with pytest.raises(downloads.DownloadError, match=cause):
        fetch(host.url + path, ["127.0.0.1"])
