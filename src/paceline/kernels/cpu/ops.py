"""The CPU's operations. Each one records a command; `capture` returns what replays them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch

from paceline.errors import StartupError
from paceline.kernels.cpu import attention, embedding, interpreter, linear, rowwise, target
from paceline.kernels.cpu.adapter_slots import AdapterSlots
from paceline.kernels.cpu.buffers import BatchInputs, Buffer, BufferPool
from paceline.kernels.cpu.exchange import Exchange
from paceline.kernels.cpu.linear_commands import ADD, WRITE, Ending, LinearRecorder
from paceline.kernels.cpu.packing import PackedMatrix, Packer
from paceline.kernels.cpu.pointer import BF16, F16, F32, Floats, operand_of
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.row_commands import Runs, record_copy, record_sum
from paceline.kernels.cpu.sampler import Sampler
from paceline.kernels.cpu.threads import Program, Threads, address
from paceline.kernels.cpu.vector import LOG2_E
from paceline.kernels.ops import (
    Activation,
    Attention,
    Batch,
    Delta,
    Draws,
    Forward,
    Function,
    LatentAttention,
    Mixture,
    Norm,
    Rows,
    WeightSpace,
)
from paceline.memory import private_bytes

_STORED: dict[torch.dtype, type[Floats]] = {
    torch.bfloat16: BF16,
    torch.float16: F16,
    torch.float32: F32,
}


class CpuOps:
    version, rounding = f"cpu {target.SOURCE_DIGEST}", target.ROUNDING

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int,
        max_rows: int,
        space: WeightSpace,
        exchange: Exchange | None = None,
    ) -> None:
        """`exchange` leads to the stage's other ranks, if it has any."""
        self.dtype, self._max_rows, self._exchange = dtype, max_rows, exchange
        self._stored = _STORED[dtype]
        self._operand = operand_of(self._stored)
        self._threads = Threads(threads, self._stored)
        self._packer = Packer(dtype, self._stored, space, slims=True)
        self._buffers, self._adapters = BufferPool(max_rows), AdapterSlots(dtype, self._stored)
        self._sampler: Sampler | None = None
        self._runs, self._counters = 0, np.zeros(0, np.int64)
        self._begin()

    def close(self) -> None:
        self._threads.close()

    def use_threads(self, count: int) -> None:
        self._threads.wanted = count

    def progress(self) -> int:
        return (self._runs << 32) + int(self._counters.sum())

    def cache_memory(self, size: int) -> torch.Tensor:
        return torch.from_numpy(private_bytes(size))

    def matrix(self, parts: Sequence[Rows], bias: torch.Tensor | None = None) -> PackedMatrix:
        return self._packer.plain(parts, bias)

    def gated_matrix(self, gate: Rows, up: Rows, bias: torch.Tensor | None = None) -> PackedMatrix:
        return self._packer.gated(gate, up, bias)

    def head_matrix(self, heads: Sequence[torch.Tensor]) -> PackedMatrix:
        return self._packer.by_head(heads)

    def adaptable(self, matrix: PackedMatrix) -> PackedMatrix:
        return self._adapters.adaptable(matrix)

    def set_adapter(self, slot: int, deltas: Sequence[Delta]) -> None:
        self._adapters.fill(slot, deltas, self._count_run)

    def capture(self, model: Callable[[Batch], Buffer]) -> Forward:
        program, inputs = self._begin()
        result = model(cast(Batch, None))  # the commands read each batch from `inputs`
        if self._exchange:
            self._exchange.meet(program)  # when one rank's run has ended, so have all
        program.finish()
        values = result.as_tensor()
        self._sampler = Sampler(result, self._threads, self._max_rows)

        def forward(batch: Batch) -> torch.Tensor:
            inputs.load(batch)
            self._run(program)
            every_row = result.rows == inputs.row_count
            return values[: len(batch.tokens if every_row else batch.output_rows)]

        return forward

    def function(
        self, operation: Callable[[Buffer, Batch], Buffer], width: int, feeds_linear: bool
    ) -> Function:
        program, inputs = self._begin()
        x = self._take(self._operand if feeds_linear else F32, width, inputs.row_count)
        arguments, results = x.as_tensor(), operation(x, cast(Batch, None)).as_tensor()
        program.finish()

        def run(rows: torch.Tensor, batch: Batch | None) -> torch.Tensor:
            if batch:
                inputs.load(batch)
            inputs.set_rows(len(rows))
            arguments[: len(rows)] = rows
            self._run(program)
            return results[: len(rows)].to(rows.dtype, copy=True)

        return run

    def join(self, x: torch.Tensor, first: int, width: int) -> torch.Tensor:
        return self._exchange.join(x, first, width, self._threads) if self._exchange else x

    def embed(self, table: PackedMatrix, batch: Batch, first: int = 0, scale: float = 1) -> Buffer:
        if table.grouping and (table.grouping.bits, table.grouping.input_bits) != (8, 8):
            raise StartupError("the embedding table is quantized, which is not supported")
        total = self._take(F32, table.inputs, self._inputs.row_count)
        y = self._exchange.part(total) if self._exchange else total
        given = self.carried(batch, table.inputs)
        arguments = lay_out(
            embedding.Embed,
            tokens=address(self._inputs.tokens),
            table=self._program.keep(self._linears.arguments(y, y, table, WRITE, y, None)),
            first=first,
            held=table.outputs,
            scale=scale,
            width=table.inputs,
            given=given.address,
            y=y.address,
            y_stride=y.stride,
        )
        self._program.add(interpreter.EMBED, arguments, y.rows, rowwise.ROWS_PER_TASK)
        if self._exchange:
            self._exchange.sum_into(self._program, total, adds=False)
        return total

    def carried(self, batch: Batch, width: int) -> Buffer:
        x = self._take(F32, width, self._inputs.row_count)
        self._inputs.given = x.as_tensor()
        return x

    def rms_norm(self, x: Buffer, norm: Norm) -> Buffer:
        y = self._take(self._operand, x.width, x.rows)
        arguments = lay_out(
            rowwise.RmsNorm,
            x=x.address,
            x_stride=x.stride,
            width=x.width,
            weight=self._padded(norm.weight),
            epsilon=norm.epsilon,
            y=y.address,
            y_stride=y.stride,
        )
        self._program.add(interpreter.RMS_NORM, arguments, x.rows, rowwise.ROWS_PER_TASK)
        return y

    def layer_norm(self, x: Buffer, norm: Norm, bias: torch.Tensor) -> tuple[Buffer, Buffer]:
        y = x if self._operand is F32 else self._take(self._operand, x.width, x.rows)
        arguments = lay_out(
            rowwise.LayerNorm,
            x=x.address,
            x_stride=x.stride,
            width=x.width,
            weight=self._padded(norm.weight),
            bias=self._padded(bias),
            epsilon=norm.epsilon,
            y=y.address,
            y_stride=y.stride,
        )
        self._program.add(interpreter.LAYER_NORM, arguments, x.rows, rowwise.ROWS_PER_TASK)
        return x, y

    def linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._linears.linear(x, matrix, WRITE, self._take(F32, matrix.outputs, x.rows))

    def activated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        y = self._take(self._operand, matrix.outputs, x.rows)
        return self._linears.linear(x, matrix, Ending(linear.ACTIVATE, activation), y)

    def add_linear(
        self, total: Buffer, x: Buffer, matrix: PackedMatrix, norm: Norm | None = None
    ) -> Buffer:
        y = self._take(F32, total.width, total.rows) if norm else total
        if self._exchange:
            self._linears.linear(x, matrix, WRITE, self._exchange.part(y))
            self._exchange.sum_into(self._program, y, adds=not norm)
        else:
            self._linears.linear(x, matrix, WRITE if norm else ADD, y)
        if norm:
            self._norm_in_place(y, norm)
            record_sum(self._program, y.address, 1, total, adds=True)
        return total

    def add_mixture(self, total: Buffer, x: Buffer, mixture: Mixture) -> Buffer:
        y = self._exchange.part(total) if self._exchange else total
        self._linears.mixture(x, mixture, y, adds=y is total)
        if self._exchange:
            self._exchange.sum_into(self._program, total, adds=True)
        return total

    def joined_linear(
        self, x: Buffer, matrix: PackedMatrix, first: int, width: int, cap: float | None = None
    ) -> Buffer:
        exchange, ending = self._exchange, Ending(linear.CAP, cap=cap) if cap else WRITE
        y = exchange.common(width, x.rows) if exchange else self._take(F32, width, x.rows)
        self._program.keep(y.memory)
        self._linears.linear(x, matrix, ending, replace(y, memory=y.memory[4 * first :]))
        if exchange:
            exchange.meet(self._program)
        return y

    def gated_linear(
        self, x: Buffer, matrix: PackedMatrix, activation: Activation = "silu"
    ) -> Buffer:
        y = self._take(self._operand, matrix.outputs, x.rows)
        return self._linears.linear(x, matrix, Ending(linear.GATE, activation), y)

    def attention(self, qkv: Buffer, layer: Attention, batch: Batch) -> Buffer:
        inputs, cache, size = self._inputs, layer.cache, layer.head_size
        group = layer.heads // layer.kv_heads
        assert cache.block_tokens == attention.BLOCK
        if size > attention.MAX_HEAD_SIZE or group > attention.MAX_QUERIES:
            raise StartupError(
                f"the CPU kernels take heads of up to {attention.MAX_HEAD_SIZE} dimensions, "
                f"and {attention.MAX_QUERIES} to a KV head; this model has {size} and {group}"
            )
        sizes = size, layer.value_size
        queries, y = (self._take(self._operand, layer.heads * it, qkv.rows) for it in sizes)
        layer_bytes = layer.kv_heads * cache.block_tokens * sum(sizes) * self._stored.size
        self._program.keep(cache.memory.numpy())
        arguments = lay_out(
            attention.Attend,
            positions=address(inputs.positions),
            ends=address(inputs.ends),
            turns=address(inputs.turns),
            tables=address(inputs.tables[layer.group]),
            row_tables=address(inputs.row_tables),
            pieces=address(inputs.pieces.bounds),
            piece_count=inputs.pieces.count,
            parts=inputs.pieces.parts,
            aside=inputs.pieces.add_layer(layer),
            kv_heads=layer.kv_heads,
            group=group,
            size=size,
            value_size=layer.value_size,
            turning=2 * layer.rotary.shape[-1],
            second_section=layer.sections[0],
            third_section=layer.sections[1],
            scale=layer.scale * LOG2_E,
            cap=(layer.cap or 0) / layer.scale,
            window=layer.window or len(layer.rotary),
            rotary=self._padded(layer.rotary),
            normed=layer.key_norm is not None,
            query_norm=self._padded(layer.query_norm.weight) if layer.query_norm else 0,
            key_norm=self._padded(layer.key_norm.weight) if layer.key_norm else 0,
            epsilon=layer.key_norm.epsilon if layer.key_norm else 0,
            cache=cache.memory.data_ptr() + layer.slot * layer_bytes,
            block_stride=cache.block_stride // self._stored.size,
            qkv=qkv.address,
            qkv_stride=qkv.stride,
            queries=queries.address,
            head_stride=self._max_rows * group * size,
            y=y.address,
            y_stride=y.stride,
        )
        self._program.add(interpreter.ROTATE_AND_STORE, arguments, qkv.rows, rowwise.ROWS_PER_TASK)
        self._program.add(
            interpreter.ATTEND, arguments, inputs.pieces.part_count, 1, layer.kv_heads
        )
        self._program.add(
            interpreter.MERGE, arguments, inputs.pieces.merge_count, 1, layer.kv_heads
        )
        return y

    def latent_attention(
        self, queries: Buffer, latents: Buffer, layer: LatentAttention, batch: Batch
    ) -> Buffer:
        heads, size, rank = (
            layer.attention.heads,
            layer.attention.head_size,
            layer.attention.value_size,
        )
        plain_size, query_size, rows = layer.plain_size, queries.width // heads, queries.rows
        copy = partial(record_copy, self._program)

        plain = self._take(self._operand, heads * plain_size, rows)
        copy(heads, plain_size, Runs(queries, 0, query_size), Runs(plain, 0, plain_size))
        absorbed = self.linear(plain, layer.into_latent)
        self._norm_in_place(latents, layer.norm)
        qkv = self._take(F32, (heads + 1) * size + rank, rows)
        copy(heads, rank, Runs(absorbed, 0, absorbed.width // heads), Runs(qkv, 0, size))
        copy(heads, size - rank, Runs(queries, plain_size, query_size), Runs(qkv, rank, size))
        copy(1, size, Runs(latents), Runs(qkv, heads * size))
        copy(1, rank, Runs(latents), Runs(qkv, (heads + 1) * size))

        padded = self.linear(self.attention(qkv, layer.attention, batch), layer.out_of_latent)
        value_size = layer.out_of_latent.head_outputs
        y = self._take(self._operand, heads * value_size, rows)
        copy(heads, value_size, Runs(padded, 0, padded.width // heads), Runs(y, 0, value_size))
        return y

    def output_rows(self, x: Buffer, batch: Batch) -> Buffer:
        y = self._take(F32, x.width, self._inputs.output_count)
        rows = address(self._inputs.output_rows)
        arguments = lay_out(rowwise.Gather, rows=rows, x=x.address, y=y.address, stride=x.stride)
        self._program.add(interpreter.GATHER, arguments, y.rows, rowwise.ROWS_PER_TASK)
        return y

    def sample(self, logits: torch.Tensor, draws: Draws) -> list[int]:
        if not self._sampler:
            buffer = self._buffers.take(F32, logits.shape[1], 0)
            self._sampler = Sampler(buffer, self._threads, self._max_rows)
        if logits.data_ptr() != self._sampler.logits.address:
            self._sampler.logits.as_tensor()[: len(logits)] = logits
        return self._sampler.run(draws)

    def _begin(self) -> tuple[Program, BatchInputs]:
        """Begin to record."""
        self._program = Program(self._threads.most)
        self._inputs = BatchInputs(self._max_rows, self._threads)
        self._padded_tensors: dict[torch.Tensor, int] = {}
        self._linears = LinearRecorder(self._program, self._inputs, self._take, self._stored)
        return self._program, self._inputs

    def _count_run(self) -> None:
        self._runs += 1

    def _run(self, program: Program) -> None:
        self._count_run()
        self._counters = program.counters
        self._threads.run(program)

    def _norm_in_place(self, x: Buffer, norm: Norm) -> None:
        """Of as many of its leading columns as the norm has weights."""
        arguments = lay_out(
            rowwise.NormInPlace,
            x=x.address,
            stride=x.stride,
            width=len(norm.weight),
            weight=self._padded(norm.weight),
            epsilon=norm.epsilon,
        )
        self._program.add(interpreter.NORM_IN_PLACE, arguments, x.rows, rowwise.ROWS_PER_TASK)

    def _take(self, element: type[Floats], width: int, rows: int, copies: int = 1) -> Buffer:
        buffer = self._buffers.take(element, width, rows, copies)
        self._program.keep(buffer.memory)
        return buffer

    def _padded(self, tensor: torch.Tensor) -> int:
        """The address of a copy whose last vector can be read whole."""
        if tensor not in self._padded_tensors:
            copy = np.pad(tensor.numpy().ravel(), (0, target.LANES))
            self._padded_tensors[tensor] = self._program.keep(copy)
        return self._padded_tensors[tensor]
