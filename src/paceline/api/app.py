"""The ASGI application."""

from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer

from paceline import __version__
from paceline.api import adapters, dashboard, manage, status
from paceline.api.access import Access
from paceline.api.errors import handle_errors
from paceline.api.guard import Guard
from paceline.api.hosting.catalog import Catalog
from paceline.api.journal import Journal
from paceline.api.nesting import require_shallow
from paceline.api.openapi import REFUSALS
from paceline.api.pictures import routes as pictures
from paceline.api.text import messages, responses
from paceline.api.text import routes as text
from paceline.api.vectors import routes as vectors


def create_app(catalog: Catalog, access: Access, media_domains: frozenset[str]) -> FastAPI:
    app = FastAPI(
        title="Paceline",
        version=__version__,
        redoc_url=None,
        responses=REFUSALS,
        swagger_ui_parameters={"validatorUrl": None},
        # The first only gives /docs a place to enter a key. The guard checks it.
        dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(require_shallow)],
    )
    app.state.catalog, app.state.media_domains = catalog, media_domains
    app.state.access, app.state.journal = access, Journal()
    for routes in (
        text,
        responses,
        messages,
        vectors,
        pictures,
        adapters,
        manage,
        status,
        dashboard,
    ):
        app.include_router(routes.router)
    handle_errors(app)
    app.add_middleware(Guard, access=access)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-paceline-replica", "x-request-id", "retry-after"],
        )
    return app
