"""Embedding and reranking models, against sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import pytest
import tiny
import torch
import transformers
from clusters import Cluster
from engines import cpu_engine, parallel_engine, request, run
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import Server

from paceline.api.hosting.text_side import TextSide
from paceline.errors import StartupError
from paceline.models.hub import locate
from paceline.protocol import Reading

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = " ".join(topics["types"].split())
TEXTS = ["", "A cat.", "Ünïcode 語 [SEP] ", *(PROSE[it : 3 * it] for it in range(9, 400, 30))]
LONG = PROSE[:4000]


@pytest.fixture(scope="module")
def embedder():
    with Cluster(EMBEDDER, "--replicas", 2) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server(RERANKER, "-pp", 2) as server:
        yield server


def embed(server, texts, **options):
    answer = server.openai.embeddings.create(model="m", input=texts, **options)
    assert [it.index for it in answer.data] == list(range(len(answer.data)))
    return np.array([it.embedding for it in answer.data], np.float32)


def test_real_embeddings_match(embedder):
    theirs = SentenceTransformer(EMBEDDER).encode([*TEXTS, LONG])
    ours = embed(embedder, [*TEXTS, LONG], extra_body={"truncate_prompt_tokens": -1})
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert (embed(embedder, TEXTS, encoding_format="float") == ours[:-1]).all()
    assert (embed(embedder, TEXTS[5]) == ours[5]).all()
    assert (embed(embedder, [101, 1037, 4937, 1012, 102]) == ours[1]).all()
    shorter = theirs[:-1, :64] / np.linalg.norm(theirs[:-1, :64], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(embedder, TEXTS, dimensions=64), shorter, atol=1e-5)


def test_real_scores_match(reranker):
    model, documents = CrossEncoder(RERANKER), [*TEXTS, LONG]
    for query in ("What are Python's types?", PROSE[5000:7000]):
        body = {"query": query, "documents": documents, "truncate_prompt_tokens": -1, "top_n": 9}
        results = reranker.http.post("/v1/rerank", json=body).json()["results"]
        theirs = model.rank(query, documents, top_k=9)
        assert [it["index"] for it in results] == [it["corpus_id"] for it in theirs]
        assert [it["relevance_score"] for it in results] == pytest.approx(
            [it["score"] for it in theirs], abs=1e-4
        )
        assert results[0]["document"]["text"] == documents[results[0]["index"]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": ["a", LONG]}, "256 tokens, but input[1] takes"),
        ({"input": []}, "empty"),
        ({"input": [99999]}, "token id 99999"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": "a", "dimensions": 385}, "384 dimensions"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "from 3 to 256"),
    ],
)
def test_bad_input(embedder, body, cause):
    response = embedder.http.post("/v1/embeddings", json=body)
    assert response.status_code == 400
    assert cause in response.text


def test_each_model_has_its_routes(embedder, reranker, cold):
    for server, path, body, cause in [
        (cold, "/v1/embeddings", {"input": "a"}, "for chat and completions"),
        (embedder, "/v1/completions", {"prompt": "a"}, "for /v1/embeddings"),
        (reranker, "/v1/embeddings", {"input": "a"}, "for /v1/rerank"),
        (
            reranker,
            "/v2/rerank",
            {"query": "a", "documents": [{"text": LONG}]},
            "documents[0] takes",
        ),
    ]:
        response = server.http.post(path, json=body)
        assert response.status_code == 400
        assert cause in response.text


def test_a_killed_replica_costs_no_text(embedder):
    texts = TEXTS[:6] * 100
    expected = np.tile(embed(embedder, TEXTS[:6]), (100, 1))
    with ThreadPoolExecutor(1) as pool:
        with embedder.fault("stuck-step") as wait_until_stuck:
            answer = pool.submit(embed, embedder, texts)
            wait_until_stuck()
            embedder.kill("replica-0")
        assert (answer.result() == expected).all()
    assert embedder.metric("migrations_total") > 0


def save_embedder(folder, family, modes, dense=False, kind=transformers.AutoModel, **settings):
    torch.manual_seed(0)
    config = tiny.configure(family, pad_token_id=tiny.EOS, **settings)
    tiny.randomized(kind.from_config(config)).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"pad_token": "</s>", "chat_template": None})
    )
    (folder / "chat_template.jinja").unlink()
    if not modes:
        return folder
    modules = {"Transformer": None, "Pooling": {"embedding_dimension": 64, "pooling_mode": modes}}
    if dense:
        modules["Dense"] = {"in_features": 64 * len(modes), "out_features": 9}
    for name, own in list(modules.items())[1:]:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(own))
    if dense:
        layer = torch.nn.Linear(64 * len(modes), 9)
        save_file(
            {f"linear.{k}": v for k, v in layer.state_dict().items()},
            folder / "Dense/model.safetensors",
        )
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": name * bool(own),
            "type": f"sentence_transformers.models.{name}",
        }
        for index, (name, own) in enumerate(modules.items())
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def vectors(engine, folder, texts, limit=1000):
    plain, reading, asked = TextSide(folder, None).plain_texts, engine.facts.reading, []
    for number, each in enumerate(texts):
        begun = [plain.begin(it, limit, not index) for index, it in enumerate(each)]
        tokens, second, _ = plain.encode(begun, limit)
        own = Reading(reading.every_row, reading.is_mutual, second)
        asked.append(request(number, tokens, 0, reading=own))
    results = run(engine, asked, 100)
    return np.array([np.frombuffer(it.vector, np.float32) for it in results]), results


EMBEDDERS = {
    "bert": (["cls", "max", "mean_sqrt_len_tokens"], {"dense": True}),
    "xlm-roberta": (["mean"], {}),
    "qwen3": (["lasttoken"], {"head_dim": 16}),
    "mistral": (["weightedmean"], {}),
    "t5": (["mean"], {"kind": transformers.AutoModelForTextEncoding, "d_kv": 16, "d_ff": 32}),
    "mpnet": (["mean"], {}),
    "gemma3_text": (["mean"], {"head_dim": 16, "use_bidirectional_attention": True}),
}
SAMPLES = ["a", PROSE[:40], PROSE[:20] + "</s>" + PROSE[:24], PROSE[:700]]


@pytest.mark.parametrize("family", EMBEDDERS)
def test_a_tiny_embedder_matches_alone_again_and_at_tp_2(family, tmp_path):
    modes, settings = EMBEDDERS[family]
    folder = save_embedder(tmp_path, family, modes, **settings)
    theirs, texts = SentenceTransformer(str(folder)).encode(SAMPLES), [(it,) for it in SAMPLES]
    with cpu_engine(folder) as engine, parallel_engine(folder, 2) as pair:
        for each in (pair, engine, engine):
            ours, results = vectors(each, folder, texts)
            np.testing.assert_allclose(ours, theirs, atol=2e-4)
    assert results[-1].cached_tokens == (704 if modes == ["lasttoken"] else 0)


@pytest.mark.parametrize("family", ["xlm-roberta", "qwen3", "distilbert"])
def test_a_tiny_reranker_matches(family, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    folder = save_embedder(tmp_path, family, None, kind=kind, num_labels=1)
    pairs = [("Which?", it) for it in SAMPLES]
    with cpu_engine(folder) as engine:
        ours = vectors(engine, folder, pairs)[0][:, 0]
    np.testing.assert_allclose(ours, CrossEncoder(str(folder)).predict(pairs), atol=1e-4)


def test_a_chat_template_applies_where_the_library_applies_it(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    embedder = save_embedder(tmp_path / "older", "qwen3", ["lasttoken"])
    reranker = save_embedder(tmp_path / "reranker", "qwen3", None, kind=kind, num_labels=1)
    for folder in (embedder, reranker):
        (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    model = SentenceTransformer(str(embedder), truncate_dim=9)
    model.max_seq_length = 60
    model[0].modality_config["message"] = model[0].modality_config["text"] | {"format": "flat"}
    model.save(str(saved := tmp_path / "saved"))
    with cpu_engine(saved) as engine:
        ours, _ = vectors(engine, saved, [(it,) for it in SAMPLES], engine.facts.max_model_len)
    np.testing.assert_allclose(ours, SentenceTransformer(str(saved)).encode(SAMPLES), atol=2e-4)
    with cpu_engine(reranker) as engine:
        ours, _ = vectors(engine, reranker, pairs := [("Which?", it) for it in SAMPLES])
    np.testing.assert_allclose(ours[:, 0], CrossEncoder(str(reranker)).predict(pairs), atol=1e-4)


def test_what_is_neither_is_refused(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    classifier = save_embedder(tmp_path / "classifier", "bert", None, kind=kind, num_labels=3)
    with pytest.raises(StartupError, match="3 labels"):
        locate(str(classifier), None, 1)
    path = save_embedder(tmp_path / "other", "bert", ["mean"]) / "modules.json"
    (settings := path.with_name("sentence_bert_config.json")).write_text(
        '{"config_args": {"a": 1}}'
    )
    with pytest.raises(StartupError, match="config_args"):
        locate(str(path.parent), None, 1)
    settings.unlink()
    path.write_text(path.read_text().replace("models.Pooling", "models.SpladePooling"))
    with pytest.raises(StartupError, match="Transformer, SpladePooling"):
        locate(str(path.parent), None, 1)
