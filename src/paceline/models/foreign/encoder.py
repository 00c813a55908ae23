"""An embedding or reranking model with no native family. Only its linear layers are ours."""

import math
from itertools import groupby, pairwise
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from paceline.errors import StartupError, explained
from paceline.kernels.ops import Batch, Forward, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.architecture import Architecture
from paceline.models.folder import MODEL_FILES, library_folder, needs_own_code, read_config
from paceline.models.model import Model
from paceline.models.modules.linears import Linears
from paceline.models.pooler import Pooler
from paceline.models.pooling import Pooling
from paceline.models.sharding import Shard
from paceline.settings import EngineOptions

_WITH_DECODERS = {"t5", "mt5", "umt5"}  # of which only the encoder is used
_USUAL_POSITIONS = 512
_PADDING = 1.25  # the most that texts in one call differ by, in length


class ForeignEncoder(Model):
    is_mutual = True  # or not, but it keeps no cache
    attends_in_pytorch = True

    def __init__(
        self, folder: Path, dtype: torch.dtype, options: EngineOptions, pooling: Pooling
    ) -> None:
        if options.shape.pp > 1:
            raise StartupError("-pp needs a model of a native family, if it does not generate text")
        self._scores, self._options = pooling.task == "rerank", options
        kind = (
            transformers.AutoModelForSequenceClassification
            if self._scores
            else transformers.AutoModel
        )
        if not self._scores and read_config(folder)["model_type"] in _WITH_DECODERS:
            kind = transformers.AutoModelForTextEncoding
        own_code = needs_own_code(folder, options.trust_remote_code)
        transformers.utils.logging.disable_progress_bar()
        with library_folder(folder, MODEL_FILES, "this model can't be served") as clean:
            self._module, report = kind.from_pretrained(
                clean,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=own_code,
                output_loading_info=True,
            )
            if missing := [it for it in report["missing_keys"] if not it.startswith("pooler.")]:
                raise StartupError(f"the checkpoint lacks the tensor {min(missing)}")
            config, ranks = self._module.config, options.shape.tp
            # Some count their positions from after the padding token's.
            padding = getattr(
                getattr(self._module.base_model, "embeddings", None), "padding_idx", None
            )
            self.max_positions = getattr(config, "max_position_embeddings", _USUAL_POSITIONS) - (
                0 if padding is None else padding + 1
            )
            # Its cache is never used, so these sizes only have to be divisible.
            self.architecture = Architecture(
                config.vocab_size, config.hidden_size, ranks, ranks, ranks, 2, 0, False, (None,)
            )
        self._module.requires_grad_(False)
        if self._scores:
            self.pooler = Pooler(folder, pooling, 1, classifier=("cls", ()))
        else:
            self.pooler = Pooler(folder, pooling, config.hidden_size)

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        Linears(ops, self._options.rank, self._options.shape.tp).replace_within(self._module)
        self._module.float()
        can_pad = self._module.config.pad_token_id is not None

        def forward(batch: Batch) -> torch.Tensor:
            spans = [slice(*it) for it in pairwise(batch.span_starts.tolist())]
            results: dict[int, torch.Tensor] = {}
            kind = _length_class if can_pad else lambda span: span.start
            for _, alike in groupby(sorted(spans, key=kind), kind):
                with explained("this model can't be served"), torch.no_grad():
                    results |= self._run(batch, list(alike))
            return torch.cat([results[span.start] for span in spans])

        return forward

    def _run(self, batch: Batch, spans: list[slice]) -> dict[int, torch.Tensor]:
        """Each span's rows, by its start. A score stands in every row."""

        def padded(values: object, padding: int = 0) -> torch.Tensor:
            whole = torch.tensor(values).long()
            return pad_sequence([whole[it] for it in spans], True, padding)

        inputs = {"attention_mask": padded([1] * len(batch.tokens))}
        if batch.types is not None:
            inputs["token_type_ids"] = padded(batch.types)
        output = self._module(padded(batch.tokens, self._module.config.pad_token_id or 0), **inputs)
        rows = output.logits[:, None] if self._scores else output.last_hidden_state
        rows = rows.expand(*inputs["attention_mask"].shape, -1)
        return {it.start: own[: it.stop - it.start] for it, own in zip(spans, rows, strict=True)}


def _length_class(span: slice) -> int:
    return int(math.log(span.stop - span.start, _PADDING))
