"""Xinference's own client, unchanged."""

import base64
import io

import pytest
import tiny_pipelines
from adapters import save_adapter
from PIL import Image
from servers import SMOL_135M, Server
from xinference_client import RESTfulClient

from paceline.api.errors import translated
from paceline.api.hosting.spec import ModelSpec
from paceline.api.xinference import launch_fields
from paceline.settings import Shape

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def keyed():
    with Server(None, "--admin-key", "boss", "--api-key", "user", key="boss") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(keyed):
    client = RESTfulClient(keyed.url, api_key="boss")
    yield client
    for name in keyed.states():
        client.terminate_model(name)
    assert client.list_models() == {}


def test_chat_and_generate_with_no_key():
    with Server(None) as server:
        client = RESTfulClient(server.url)
        uid = client.launch_model(model_name=SMOL_135M, model_engine="transformers", n_gpu=None)
        assert list(client.list_models()) == [uid] == [SMOL_135M]
        described = client.describe_model(uid)
        assert (described["model_type"], described["context_length"]) == ("LLM", 8192)
        assert client.get_launch_model_progress(uid)["progress"] == 1
        model, config = client.get_model(uid), {"temperature": 0, "max_tokens": 12}
        whole = model.chat(QUESTION, generate_config=config)["choices"][0]["message"]["content"]
        chunks = model.chat(
            QUESTION, enable_thinking=False, generate_config=config | {"stream": True}
        )
        assert (
            "Paris"
            in whole
            == "".join(it["choices"][0]["delta"].get("content", "") for it in chunks)
        )
        assert "Paris" in model.generate("The capital of France is", config)["choices"][0]["text"]
        client.terminate_model(uid)
        with pytest.raises(RuntimeError, match="not served here"):
            client.get_model(uid)


def test_keys(keyed, random_model):
    with pytest.raises(RuntimeError, match="a valid API key is needed"):
        RESTfulClient(keyed.url).list_models()
    user = RESTfulClient(keyed.url, api_key="user")
    assert user.list_models() == {}
    with pytest.raises(RuntimeError, match="--admin-key"):
        user.launch_model("m", model_path=str(random_model))


def test_a_launch_under_a_name_with_a_slash_is_cancelled(keyed, client, random_model):
    uid = client.launch_model("a/b", model_path=str(random_model), wait_ready=False)
    with pytest.raises(RuntimeError, match="--admin-key"):
        RESTfulClient(keyed.url, api_key="user").terminate_model(uid)
    assert list(keyed.states()) == ["a/b"]
    client.cancel_launch_model(uid)
    assert keyed.states() == {}


def test_roles_and_adapters(keyed, client, random_model, tmp_path):
    lora = {"lora_name": "tuned", "local_path": str(save_adapter(random_model, tmp_path))}
    uid = client.launch_model(
        "anything",
        model_uid="pd",
        model_path=str(random_model),
        replica=2,
        replica_config=[{"role": "prefill"}, {"role": "decode"}],
        peft_model_config={"lora_list": [lora]},
    )
    assert [it["role"] for it in keyed.replicas()] == ["prefill", "decode"]
    model, config = RESTfulClient(keyed.url, api_key="user").get_model(uid), {"max_tokens": 2}
    assert model.generate("x" * 200, config)["usage"]["prompt_tokens_details"]["pulled_tokens"]
    assert model.generate("x", config | {"lora_name": "tuned"})["model"] == "tuned"
    with pytest.raises(RuntimeError, match="no adapter of pd"):
        model.generate("x", config | {"lora_name": "pd"})


def test_embeddings_and_reranking(client):
    client.launch_model("sentence-transformers/all-MiniLM-L6-v2", "embedding", model_uid="e")
    client.launch_model("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank", model_uid="r")
    vectors = client.get_model("e").create_embedding(["a", "b"])["data"]
    assert [len(it["embedding"]) for it in vectors] == [384, 384]
    documents = ["Owls hunt at night.", "Paris is the capital of France."]
    ranked = client.get_model("r").rerank(documents, "France's capital", 1, return_len=True)
    assert [it["index"] for it in ranked["results"]] == [1]
    assert ranked["meta"]["tokens"]["input_tokens"] > 10


def test_images(client, tmp_path):
    folder = tiny_pipelines.save(tmp_path, "flux")
    model = client.get_model(client.launch_model("flux", "image", model_path=str(folder)))
    settings = {"size": "32*32", "num_inference_steps": 2, "seed": 3}
    (made,) = model.text_to_image("an owl", **settings)["data"]
    file = base64.b64decode(made["url"].partition(",")[2])
    assert (Image.open(io.BytesIO(file)).size, made["seed"]) == ((32, 32), 3)
    edited = model.image_to_image(file, "snow", **settings)["data"]
    assert edited == model.image_edit(file, "snow", **settings)["data"] != [made]
    assert model.inpainting(file, file, "snow", **settings)["data"] != edited


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_name": "qwen2.5-instruct"}, "give the Hugging Face name"),
        ({"model_type": "audio"}, "model_type"),
        ({"model_format": "ggufv2"}, "model_format"),
        ({"envs": {"A": "1"}}, "envs is not supported"),
        ({"trust_remote_code": True}, "server's own"),
        ({"replica": 3, "replica_config": [{}, {}]}, "2 entries"),
        ({"replica_config": [{"role": "prefill"}]}, "must both be"),
    ],
)
def test_what_cannot_be_launched_is_named(client, fields, cause):
    with pytest.raises(RuntimeError, match=cause):
        client.launch_model(**{"model_name": "a/b"} | fields)


@pytest.mark.parametrize(
    ("fields", "duties"),
    [
        ({"replica": 2}, [("both", Shape())] * 2),
        ({"n_gpu": 2, "n_worker": 3}, [("both", Shape(2, 3))]),
        ({"tensor_parallel_size": 4}, [("both", Shape(4))]),
        ({"replica_config": [{"devices": [{"gpu_idx": [0, 1]}]}]}, [("both", Shape(2))]),
        (
            {
                "replica_config": [
                    {"role": "decode"},
                    {"role": "prefill", "devices": [{"n_gpu": 2}]},
                ]
            },
            [("prefill", Shape(2)), ("decode", Shape())],
        ),
    ],
)
def test_layouts(fields, duties):
    own, _ = launch_fields({"model_name": "a/b", "n_gpu": "auto"} | fields)
    assert list(translated(ModelSpec, own).duties) == duties
