"""Every vision family against `transformers`."""

import dataclasses
import json
import shutil
import threading

import pytest
import tiny_vision
import transformers
from checker import (
    assert_matches,
    assert_matches_in_chunks_cached_pulled_and_at_tp_2,
    assert_reference_ops_match,
)
from engines import cpu_engine, request, run
from msgspec.structs import replace
from servers import SMOL_VLM, wait_until
from tiny_vision import noise

from paceline.api.hosting.text_side import TextSide
from paceline.chat.images import ImageFile
from paceline.chat.template import IMAGE
from paceline.engine.sequence import Sequence
from paceline.errors import StartupError
from paceline.models.hub import locate
from paceline.settings import EngineOptions


def tiny_case(folder, family, *content):
    return tiny_vision.case(folder, tiny_vision.library_processor(folder, family), *content)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_tiny_model_matches_in_chunks_cached_pulled_and_at_tp_2(family, tmp_path):
    folder = tiny_vision.save(tmp_path, family)
    pictures = noise(90, 50), noise(17, 40, 1), noise(8, 8, 2)
    case = tiny_case(folder, family, "Look at ", *pictures[:2], "and, " * 9, pictures[2], "?")
    assert_reference_ops_match(case)
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(case)


def test_real_smolvlm_matches(tmp_path):
    """With one tile an image. The tiny model of its family has several."""
    folder = shutil.copytree(locate(SMOL_VLM, None, 1), tmp_path / "model")
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    case = tiny_vision.case(folder, processor, noise(9, 6).resize((300, 200)), "What is this?")
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(case, 5e-3)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_neighbours_chunks_and_preemption_change_no_bit(family, tmp_path):
    folder = tiny_vision.save(tmp_path, family)
    cases = [
        tiny_case(folder, family, "a" * 11 * it, noise(30 + it, 40, it), noise(20, 20), "?")
        for it in range(6)
    ]
    asked = [
        request(number, it.prompt, 90, images=it.images, logprobs=0)
        for number, it in enumerate(cases)
    ]
    with cpu_engine(folder, threads=1) as engine:
        alone = [run(engine, [it], 576)[0].logprobs for it in asked]
        size = 22 * engine.stage.store.stride
    with cpu_engine(folder, kv_cache_bytes=size, speculate=False) as engine:
        assert [it.logprobs for it in run(engine, asked, 20)] == alone
        assert engine.scheduler.preemptions


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")


def test_streams_go_on_while_an_image_is_encoded(qwen, monkeypatch):
    monkeypatch.setattr("paceline.engine.engine.STEP_SECONDS", 0)
    case = tiny_case(qwen, "qwen2_5_vl", noise(60, 60), "?")
    asked = request(1, case.prompt, images=case.images, logprobs=0)
    with cpu_engine(qwen, speculate=False) as engine:
        engine.scheduler.add(stream := Sequence(request(0, [5], 4000)))
        engine.scheduler.add(Sequence(asked, sights=engine.sights))
        while not engine.encoder.current:
            engine.step()
        before = stream.generated
        while not engine.step().encoded:
            pass
        assert stream.generated - before > 20


def test_a_small_image_passes_a_large_one_and_neither_changes(qwen, monkeypatch):
    cases = [tiny_case(qwen, "qwen2_5_vl", noise(it, it), "?") for it in (60, 12)]
    asked = [
        request(number, it.prompt, images=it.images, logprobs=0) for number, it in enumerate(cases)
    ]
    with cpu_engine(qwen) as engine:
        alone = [run(engine, [it])[0] for it in asked]
    with cpu_engine(qwen) as engine:
        monkeypatch.setattr("paceline.engine.engine.STEP_SECONDS", 0)
        for it in asked:
            engine.scheduler.add(Sequence(it, sights=engine.sights))
        reports = []
        while engine.has_work:
            reports.append(engine.step())
    assert [it.rows for report in reports for it in report.encoded] == [9, 225]
    for expected in alone:
        outputs = [it for report in reports for it in report.outputs if it.id == expected.id]
        assert [score for it in outputs for score in it.logprobs] == expected.logprobs


def test_the_image_processors_settings_can_be_overridden(qwen):
    def tokens(**settings):
        images = TextSide(qwen, None, EngineOptions(image_settings=settings)).images
        (picture,) = images.examine([ImageFile(tiny_vision.saved(noise(60, 60)), False)], b"")
        return picture.outline.tokens

    assert (tokens(), tokens(max_pixels=400)) == (225, 25)
    with pytest.raises(StartupError, match="can't set max_pixel "):
        tokens(max_pixel=400)


def test_a_cancelled_image_is_dropped_halfway_and_a_bad_one_fails_alone(qwen, monkeypatch):
    monkeypatch.setattr("paceline.engine.engine.STEP_SECONDS", 0)
    case, other = (tiny_case(qwen, "qwen2_5_vl", noise(60, 60, it), "?") for it in range(2))
    asked = request(1, case.prompt, images=case.images, logprobs=0, prompt_logprobs=0)
    damaged = request(2, other.prompt, images=(replace(other.images[0], key=b"", file=b"junk"),))
    with cpu_engine(qwen) as engine:
        (expected,) = run(engine, [asked])
        engine.scheduler.add(
            Sequence(request(0, other.prompt, images=other.images), sights=engine.sights)
        )
        for _ in range(5):
            wait_until(lambda: engine.step() and engine.encoder.current)
        engine.scheduler.remove(0)
        assert not engine.step().encoded
        failed, answer = run(engine, [damaged, asked])
    assert "none of PNG" in failed.error
    assert answer == expected
    wait_until(lambda: all(it.name != "tower" for it in threading.enumerate()))


def test_a_folder_in_the_published_layout(qwen, tmp_path):
    """Qwen's own files have the decoder's settings at the top, and an older name for its rotary."""
    case, folder = (
        tiny_case(qwen, "qwen2_5_vl", noise(30, 40), "?"),
        shutil.copytree(qwen, tmp_path / "it"),
    )
    config = json.loads((folder / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": rope["rope_theta"]}))
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "chat_template.jinja").write_text("{{ 'Text alone: ' + messages[0].content }}")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    assert IMAGE in TextSide(folder, None).template.render(
        [{"role": "user", "content": IMAGE}], [], {}
    )
    with cpu_engine(folder) as engine:
        assert_matches(dataclasses.replace(case, folder=folder), engine)
