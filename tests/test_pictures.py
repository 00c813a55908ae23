"""Image models through the `openai` client, against diffusers."""

import base64
import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace

import diffusers
import numpy as np
import openai
import psutil
import pytest
import tiny_pipelines
import torch
from clusters import Cluster
from PIL import Image
from servers import command, wait_until

from paceline.diffusion.loading import Checkpoint
from paceline.diffusion.lockstep import Lockstep
from paceline.diffusion.plans import held_bytes
from paceline.diffusion.prompts import Prompts
from paceline.diffusion.studio import Studio
from paceline.errors import StartupError
from paceline.models.pipeline_folder import require_loadable
from paceline.protocol import Painting, Sampling, Submit
from paceline.settings import EngineOptions

SHARDED = ["flux", "sd3", "qwen"]
STEPS = {"num_inference_steps": 3}
GUIDED = {
    "flux": {"true_cfg_scale": 2.0, "guidance_scale": 2.5},
    "sd3": {"guidance_scale": 2.5},
    "qwen": {"true_cfg_scale": 2.0},
    "unet": {"guidance_scale": 2.5},
}
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8))
FAILING_SEED = 666  # under the faults "raising-rank-N"


class Studios(Cluster):
    def batches(self):
        """The seeds of each."""
        return [
            sorted(map(int, it.split())) for it in self.notes("batches").read_text().splitlines()
        ]

    def steps(self):
        return self.notes("steps").stat().st_size

    def last_painted(self):
        return self.notes("steps").stat().st_mtime

    def queued(self):
        return self.replicas()[0]["assigned"]

    def connection(self, path, body):
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, json.dumps(body), {"authorization": "Bearer a"})
        return contextlib.closing(connection)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {it: tiny_pipelines.save(tmp_path_factory.mktemp(it), it) for it in GUIDED}


@pytest.fixture(scope="module")
def servers(folders):
    """By family and flags, each started once."""
    running = {}

    def get(family, *flags):
        if (key := (family, *flags)) not in running:
            keys = ["--api-key", "a", "--api-key", "b", "--threads", 1]
            running[key] = Studios(folders[family], *keys, *flags, key="a", env={"PAINTS": "1"})
        return running[key]

    yield get
    for server in running.values():
        server.__exit__()


def reference(folder, prompt, seed, kind=diffusers.DiffusionPipeline, dtype=None, **settings):
    pipeline = kind.from_pretrained(folder, dtype=dtype)
    settings = {"width": 48, "height": 32} | STEPS | settings
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt=prompt, generator=generator, **settings).images[0]


def picture(item):
    return Image.open(io.BytesIO(base64.b64decode(item.b64_json)))


def distance(one, other):
    assert one.size == other.size
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).max()


def generate(server, prompt="an owl", n=1, stream=False, **extra):
    return server.openai.images.generate(
        prompt=prompt, n=n, size="48x32", stream=stream, extra_body=STEPS | extra
    )


def file_of(image, kind="png"):
    image.save(file := io.BytesIO(), kind)
    return f"picture.{kind}", file.getvalue()


def cpu_seconds(server):
    pids = [pid for it in server.replicas() for pid in it["pids"]]
    return sum(psutil.Process(pid).cpu_times().user for pid in pids)


@pytest.mark.parametrize(
    ("family", "tp"), [*((it, 1) for it in GUIDED), *((it, 2) for it in SHARDED)]
)
def test_pictures_are_those_of_diffusers(folders, servers, family, tp):
    server, folder, rounding = servers(family, "-tp", tp), folders[family], tp - 1
    first = reference(folder, "an owl", 7)
    assert distance(picture(generate(server, seed=7).data[0]), first) <= rounding
    assert distance(reference(folder, "a red fox", 7), first) > 1

    guided = GUIDED[family] | {"negative_prompt": "blur"}
    with ThreadPoolExecutor() as pool, server.fault("stuck-step") as reached:
        asked = {"a cat": 1, "two dogs, asleep": 2, "": 3}
        pool.submit(generate, server)
        reached()
        jobs = {it: pool.submit(generate, server, it, seed=asked[it], **guided) for it in asked}
        wait_until(lambda: server.queued() == 4)
    for prompt, job in jobs.items():
        theirs = reference(folder, prompt, asked[prompt], **guided)
        assert distance(picture(job.result().data[0]), theirs) <= 1
    assert server.batches()[-1] == [1, 2, 3]

    edited = server.openai.images.edit(
        image=file_of(NOISE), prompt="snow", n=2, extra_body={"seed": 4, "strength": 0.7} | STEPS
    )
    kind, sizes = diffusers.AutoPipelineForImage2Image, {"image": NOISE, "strength": 0.7}
    for item, seed in zip(edited.data, (4, 5), strict=True):
        assert distance(picture(item), reference(folder, "snow", seed, kind, **sizes)) <= 1


@pytest.mark.parametrize("family", SHARDED)
def test_ranks_hold_their_share(folders, servers, family):
    whole = held_bytes(diffusers.DiffusionPipeline.from_pretrained(folders[family]).transformer)
    (replica,) = servers(family, "-tp", 2).replicas()
    assert [0.5 < it / whole < 0.6 for it in replica["denoiser_bytes"]] == [True, True]


@pytest.mark.parametrize("is_transparent", [True, False])
def test_a_mask_is_edited_where_it_is_transparent_or_white(folders, servers, is_transparent):
    white = Image.new("L", NOISE.size)
    white.paste(255, (0, 0, 24, 32))
    mask = white
    if is_transparent:
        mask = NOISE.copy()
        mask.putalpha(white.point(lambda level: 255 - level))
    answer = servers("flux", "-tp", 2).openai.images.edit(
        image=[file_of(NOISE)], mask=file_of(mask), prompt="snow", extra_body={"seed": 4} | STEPS
    )
    kind = diffusers.AutoPipelineForInpainting
    theirs = reference(folders["flux"], "snow", 4, kind, image=NOISE, mask_image=white)
    assert distance(picture(answer.data[0]), theirs) <= 1


def test_the_reply_gives_a_seed_that_repeats_the_picture(servers):
    server = servers("flux", "-tp", 2)
    first, other = generate(server, n=2), generate(server)
    assert [it.seed for it in first.data] == [first.seed, first.seed + 1] != [other.seed]
    assert (
        distance(picture(generate(server, seed=first.seed + 1).data[0]), picture(first.data[1]))
        <= 1
    )


def test_defaults_are_the_pipelines(folders, servers):
    answer = servers("sd3", "-tp", 1).openai.images.generate(prompt="a", extra_body={"seed": 1})
    unset = {"width": None, "height": None, "num_inference_steps": 28}
    assert distance(picture(answer.data[0]), reference(folders["sd3"], "a", 1, **unset)) == 0
    assert answer.size == "64x64"


def test_formats(servers):
    server = servers("flux", "-tp", 1)
    for kind in ("png", "jpeg", "webp"):
        assert picture(generate(server, output_format=kind).data[0]).format == kind.upper()
    fine, coarse = (
        generate(server, seed=1, output_format="jpeg", output_compression=it) for it in (100, 10)
    )
    assert len(coarse.data[0].b64_json) < len(fine.data[0].b64_json)
    assert generate(server, response_format="url").data[0].url.startswith("data:image/png;base64,")
    assert generate(server, negative_prompt="x").warnings == [
        "negative_prompt has no effect unless true_cfg_scale is above 1"
    ]


def test_a_stream_reports_each_step(servers):
    server = servers("flux", "-tp", 1)
    *steps, last = generate(server, stream=True, seed=3)
    assert [(it.type, it.step, it.steps) for it in steps] == [
        ("image_generation.progress", step, 3) for step in range(4)
    ]
    assert (last.type, last.seed) == ("image_generation.completed", 3)
    assert last.b64_json == generate(server, seed=3).data[0].b64_json


def test_prompts_are_encoded_once_for_each_key(servers):
    server = servers("flux", "-tp", 1)

    def encoded(key, n=1):
        before, client = server.metric("prompts_encoded_total"), server.openai.copy(api_key=key)
        client.images.generate(prompt="a rare prompt", n=n, size="32x32", extra_body=STEPS)
        return server.metric("prompts_encoded_total") - before

    assert [encoded("a", 3), encoded("a"), encoded("b")] == [1, 0, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"size": "33x32"},
        {"size": "8x8"},
        {"size": "4096x4096"},
        {"size": "large"},
        {"n": 0},
        {"n": 11},
        {"num_inference_steps": 0},
        {"num_inference_steps": 201},
        {"guidance_scale": -1},
        {"true_cfg_scale": 2},
        {"seed": 2**63},
        {"output_format": "gif"},
        {"quality": "hd"},
        {"background": "transparent"},
        {"strength": 0.5},
        {"prompt": "x" * 32_001},
        {"prompt": "\ud800"},
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_bad_value_is_refused_before_any_work(servers, fields):
    server = servers("sd3", "-tp", 1)
    before, body = len(server.batches()), json.dumps({"prompt": "a"} | fields)
    response = server.http.post("/v1/images/generations", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)
    assert len(server.batches()) == before


def test_bad_edits_and_other_routes(servers):
    server, good = servers("sd3", "-tp", 1), file_of(NOISE)
    for files, cause in [
        ({"image": ("a.png", good[1][:200])}, "image can't be read"),
        ({"image": good, "extra_body": {"num_inference_steps": 1}}, "leave none to run"),
        ({"image": [good, good]}, "one image"),
        ({"image": good, "mask": file_of(Image.new("L", (8, 8), 255))}, "the mask is 8x8"),
        ({"image": good, "mask": file_of(Image.new("L", NOISE.size))}, "no transparent or white"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.openai.images.edit(prompt="a", **files)
    assert server.http.post("/v1/images/edits", json={"prompt": "a"}).status_code == 400
    for path in ("/v1/completions", "/tokenize"):
        assert "for /v1/images" in server.http.post(path, json={"prompt": "a"}).text
    assert (
        server.http.post("/v1/images/generations", headers={"authorization": ""}).status_code == 401
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_stops_the_work_within_a_step(servers, stream):
    server = servers("flux", "-tp", 2)
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.fault("stuck-step") as reached:
        body = {"prompt": "a", "size": "32x32", "num_inference_steps": 200, "stream": stream}
        with server.connection("/v1/images/generations", body):
            reached()
        wait_until(
            lambda: server.metric("request_success_total", finished_reason="abort") > aborted
        )
        before = server.steps()
    wait_until(lambda: not server.replicas()[0]["running"])
    assert server.steps() - before <= 1
    assert generate(server).data


@pytest.mark.parametrize("rank", [0, 1])
def test_a_request_that_raises_on_one_rank_harms_no_other(folders, servers, rank):
    server = servers("flux", "-tp", 2)
    (before,) = server.replicas()
    with server.fault(f"raising-rank-{rank}"), ThreadPoolExecutor() as pool:
        with server.fault("stuck-step") as reached:
            pool.submit(generate, server)
            reached()
            bad, good = (pool.submit(generate, server, seed=it) for it in (FAILING_SEED, 7))
            wait_until(lambda: server.queued() == 3)
        with pytest.raises(openai.InternalServerError, match="a fault in a block"):
            bad.result()
        assert (
            distance(picture(good.result().data[0]), reference(folders["flux"], "an owl", 7)) <= 1
        )
    assert [7, FAILING_SEED] in server.batches()
    assert server.replicas()[0]["pids"] == before["pids"]


def test_a_killed_rank_costs_no_picture(folders, servers):
    server = servers("flux", "-tp", 2)
    with server.fault("stuck-step") as reached:
        stream = generate(server, stream=True)
        reached()
        os.kill(server.replicas()[0]["pids"][1], signal.SIGKILL)
    *steps, last = stream
    assert [it.step for it in steps] == [0, 1, 2, 3]
    assert distance(picture(last), reference(folders["flux"], "an owl", last.seed)) <= 1
    assert server.metric("migrations_total") == 1


@pytest.mark.slow
def test_ranks_idle_past_every_deadline_at_no_cost(servers):
    server = servers("qwen", "-tp", 2)
    # It has mostly been idle since the first test.
    before = cpu_seconds(server)
    time.sleep(max(1, server.last_painted() + 35 - time.time()))
    assert cpu_seconds(server) - before < 0.5
    assert generate(server).data
    assert server.replicas()[0]["restarts"] == 0


def paint(folder, options=EngineOptions(), seed=7, texts=None, **settings):  # noqa: B008
    checkpoint, lockstep = Checkpoint(folder, options), Lockstep(0, [])
    pipeline = checkpoint.load(torch.device("cpu"), None)
    studio = Studio(pipeline, lockstep, checkpoint.dtype, options.step_cache)
    settings = {"width": 48, "height": 32} | STEPS | settings
    painting = Painting("generate", settings, {"prompt": "an owl"} | (texts or {}))

    def once():
        (output,) = studio.paint([Submit(0, b"", 0, Sampling(0, seed, painting=painting))])
        return Image.frombytes(output.picture.mode, output.picture.size, output.picture.data)

    image = once()
    assert distance(image, once()) == 0
    return image


@pytest.mark.parametrize("family", SHARDED)
def test_step_caching_changes_the_picture_a_little(folders, family):
    settings = GUIDED[family] | {"num_inference_steps": 12, "texts": {"negative_prompt": "blur"}}
    plain = paint(folders[family], **settings)
    assert (
        0 < distance(paint(folders[family], EngineOptions(step_cache=0.9), **settings), plain) < 40
    )
    assert distance(paint(folders[family], EngineOptions(step_cache=1e-9), **settings), plain) == 0


def test_no_picture_depends_on_anothers_seed(folders):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders["sd3"])
    pipeline.scheduler.register_to_config(stochastic_sampling=True)
    studio = Studio(pipeline, Lockstep(0, []), torch.float32, 0)
    painting = Painting("generate", STEPS, {"prompt": "a"})
    with pytest.raises(RuntimeError, match="another's seed"):  # so each is painted alone
        studio.paint([Submit(it, b"", 0, Sampling(0, it, painting=painting)) for it in (1, 2)])
    assert studio.batch_limit(painting) == 1


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_list_of_the_pipelines_own_is_not_dealt_out_to_the_prompts(rows):
    def encode_prompt(prompt, instructions):
        prompts = [prompt] if isinstance(prompt, str) else prompt
        return (torch.tensor([[len(it + "".join(instructions))] for it in prompts]),)

    pipeline, prompts = (
        SimpleNamespace(encode_prompt=encode_prompt),
        Prompts(Lockstep(0, []), "cpu"),
    )
    prompts.serve(pipeline)
    prompts.tenants, prompts.texts = [""] * rows, [texts := ["a", "bb", "ccc"][:rows]]
    assert pipeline.encode_prompt(texts, ["x", "yy"])[0].tolist() == [[4], [5], [6]][:rows]


def test_16_bits_are_kept(tmp_path):
    folder = tiny_pipelines.save(tmp_path, "flux", torch.bfloat16)
    assert Checkpoint(folder, EngineOptions()).dtype == torch.bfloat16
    assert distance(paint(folder), reference(folder, "an owl", 7, dtype=torch.bfloat16)) <= 8


def test_folders_as_people_save_them(folders, tmp_path):
    folder = shutil.copytree(folders["flux"], tmp_path / "copy")
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    for part, variant in {"text_encoder": "fp16", "transformer": "bf16"}.items():
        (path,) = (folder / part).glob("*.safetensors")
        path.rename(path.with_suffix(f".{variant}.safetensors"))
    (folder / "vae/._config.json").write_bytes(b"\0\5\x16\7\xff")
    assert distance(paint(folder), reference(folders["flux"], "an owl", 7)) == 0

    (weights,) = (folder / "vae").glob("*.safetensors")
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(StartupError, match=r"vae.* must be in the safetensors format"):
        paint(folder)


def test_what_cannot_be_served_is_named(folders, tmp_path):
    for family, tp, cause in [("unet", 2, "-tp is for Flux"), ("flux", 3, "4 attention heads")]:
        with pytest.raises(StartupError, match=cause):
            require_loadable(folders[family], False, tp)
    folder = shutil.copytree(folders["flux"], tmp_path / "copy")
    (folder / "vae/diffusers.py").write_text("raise SystemExit")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        require_loadable(folder, False, 1)
    ended = subprocess.run(
        command(folders["flux"], "--port", 0, "-pp", 2), capture_output=True, text=True
    )
    assert "-pp is not for image models" in ended.stderr
