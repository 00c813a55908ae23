"""Gets the files of a chat's images, within limits."""

import asyncio
import base64
from urllib.parse import unquote

from fastapi import Request

from paceline.api.bodies.chat import ChatMessage, ImageUrl
from paceline.api.hosting.served import ServedModel
from paceline.api.text.downloads import DownloadError, download
from paceline.chat.images import ImageFile
from paceline.errors import RequestError

MAX_IMAGES = 64
MAX_DOWNLOAD_BYTES = 64 << 20  # for one chat


async def image_files(
    request: Request, model: ServedModel, messages: list[ChatMessage]
) -> list[ImageFile]:
    images = [image for message in messages for image in message.images]
    if not images:
        return []
    if not model.images:
        raise RequestError(f"{model.name} is a text model, and takes no images", param="messages")
    if len(images) > MAX_IMAGES:
        message = f"the chat has {len(images)} images; the limit is {MAX_IMAGES}"
        raise RequestError(message, param="messages")
    downloaded = 0

    def count(size: int) -> None:
        nonlocal downloaded
        if (downloaded := downloaded + size) > MAX_DOWNLOAD_BYTES:
            raise DownloadError(f"a chat's downloads are limited to {MAX_DOWNLOAD_BYTES >> 20} MiB")

    async def get(number: int, image: ImageUrl) -> ImageFile:
        try:
            if image.url[:5].lower() == "data:":
                content = await asyncio.to_thread(_decode, image.url)
            else:
                content = await download(image.url, request.app.state.media_domains, count)
        except (DownloadError, ValueError) as error:
            message = f"image {number} can't be fetched: {error}"
            raise RequestError(message, code="invalid_image_url", param="messages") from error
        return ImageFile(content, image.detail == "low")

    tenant, quota = request.scope["tenant"], model.deployment.quota
    quota.take(tenant, len(images))  # each may hold a socket
    tasks = [asyncio.create_task(get(*it)) for it in enumerate(images, 1)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        quota.give_back(tenant, len(images))
        for task in tasks:
            task.cancel()


def _decode(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ValueError("a data URL must be in base64")
    return base64.urlsafe_b64decode(unquote(payload) + "==")  # which takes either alphabet
