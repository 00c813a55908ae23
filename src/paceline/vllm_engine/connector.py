"""The KV connector. In vLLM's scheduler it plans loads and saves, and in its workers does them.

vLLM keeps its own cache. Each full block is also saved to the replica's pool, from which peers and
the disk take it as they do the native engine's, and what they give is loaded from there.
"""

import logging
import os
import threading
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)

from paceline.channel import Channel
from paceline.host import die_with_parent
from paceline.kv.keys import BLOCK_TOKENS, extend_keys
from paceline.protocol import HEARTBEAT_SECONDS
from paceline.sockets import connect, set_patience
from paceline.vllm_engine.tray import Loading, Tray, open_tray
from paceline.vllm_engine.wire import Beat, Hello, Invitation, Taken, Ticket


@dataclass
class _Plan(KVConnectorMetadata):
    step: int = 0
    loads: dict[str, Loading] = field(default_factory=dict)  # by request
    saves: dict[bytes, int] = field(default_factory=dict)  # vLLM's blocks, by key
    saves_prompt: bool = False


class _Followed:
    def __init__(self, request: Any, ticket: Ticket) -> None:
        self.request, self.ticket, self.saved = request, ticket, ticket.hit
        self.has_loaded = False  # or tried to, which is done only once
        self._tokens, self._keys = array("i"), list[bytes]()

    def keys(self) -> list[bytes]:
        self._tokens.extend(self.request.all_token_ids[len(self._tokens) :])
        extend_keys(self._keys, self.ticket.root, self._tokens, self.ticket.images)
        return self._keys


class PacelineConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        die_with_parent()
        logging.getLogger("vllm.logging_utils.dump_input").disabled = True  # it quotes requests
        self._config, self._cache_config = vllm_config, kv_cache_config
        text = vllm_config.kv_transfer_config.kv_connector_extra_config["invitation"]
        invitation = msgspec.json.decode(text, type=Invitation)
        self._network = invitation.network
        set_patience(connection := connect(invitation.address, invitation.network, 30), 0)
        self._channel = Channel(connection, Taken)
        self._followed: dict[str, _Followed] = {}
        self._plan = _Plan()
        self._tray: Tray | None = None
        self._loaded: set[str] = set()
        if role == KVConnectorRole.SCHEDULER:
            self._channel.send(Hello(is_worker=False))
        threading.Thread(target=self._beat, name="beat", daemon=True).start()

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a save that is lost is a cache miss

    def _beat(self) -> None:
        try:
            while True:
                self._channel.send(Beat())
                time.sleep(HEARTBEAT_SECONDS)
        finally:
            os._exit(1)  # the replica has gone

    # In the scheduler.

    def on_new_request(self, request: Any) -> None:
        if ticket := (request.kv_transfer_params or {}).get("ticket"):
            decoded = msgspec.msgpack.decode(ticket, type=Ticket)
            self._followed[request.request_id] = _Followed(request, decoded)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        followed = self._followed.get(request.request_id)
        hit = followed.ticket.hit * BLOCK_TOKENS if followed and not followed.has_loaded else 0
        # As an asynchronous load, since vLLM caches and reads other blocks before they have come.
        return max(0, hit - num_computed_tokens), hit > num_computed_tokens

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            followed = self._followed[request.request_id]
            ticket, (table,) = followed.ticket, blocks.get_block_ids()
            own = slice(ticket.hit - num_external_tokens // BLOCK_TOKENS, ticket.hit)
            load = Loading(ticket.attempt, ticket.pool, own.start, followed.keys()[own], table[own])
            self._plan.loads[request.request_id], followed.has_loaded = load, True

    def build_connector_meta(self, scheduler_output: Any) -> _Plan:
        plan, self._plan = self._plan, _Plan(self._plan.step + 1)
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            if not (followed := self._followed.get(request_id)):
                continue
            request = followed.request
            # A preemption or a failed load sets it back. Tokens that are guessed have no key.
            first = min(followed.saved, request.num_computed_tokens // BLOCK_TOKENS)
            last = min(request.num_computed_tokens + count, request.num_tokens) // BLOCK_TOKENS
            if last > first:
                (table,) = scheduler_output.kv_connector_block_state.get_block_ids(request_id)
                plan.saves.update(zip(followed.keys()[first:last], table[first:last], strict=True))
                plan.saves_prompt |= not request.num_output_tokens
            followed.saved = last
        return plan

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._followed.pop(request.request_id, None)
        return False, None

    request_finished = request_finished_all_groups

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._tray = open_tray(
            kv_caches, self._config, self._cache_config, self._channel, self._network
        )
        self._channel.send(self._tray.hello() if self._tray else Hello(is_worker=True))

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        plan = self._get_connector_metadata()
        if self._tray:
            for load in plan.loads.values():
                self._tray.load(load)
        self._loaded.update(plan.loads)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loaded, self._loaded = self._loaded, set()
        return None, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._tray.take_failed() if self._tray else set()

    def wait_for_save(self) -> None:
        if self._tray and (plan := self._get_connector_metadata()).saves:
            # Whoever hears of a prompt's first token must be able to pull its blocks.
            self._tray.save(plan.saves, plan.step, waits=plan.saves_prompt)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request waits until all of its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved after the last, which leaves CUDA graphs whole."""
