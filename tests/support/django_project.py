"""A Django project with REST Framework. It runs in a process of its own, for its settings."""

import os

import django
from django.conf import settings
from django.core.asgi import get_asgi_application

from limits_middleware import LimitsMiddleware, Policy

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    REST_FRAMEWORK={
        "UNAUTHENTICATED_USER": None,
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    },
)
django.setup()


def patterns():
    from django.urls import include, path
    from rest_framework import response, routers, viewsets

    class Notes(viewsets.ViewSet):
        def create(self, request, **_):
            return response.Response(len(request.data))

        update = partial_update = create

    router = routers.DefaultRouter()
    router.register("notes", Notes, basename="note")
    article = Notes.as_view({"post": "create"})
    return [path("api/", include(router.urls)), path("articles/<slug:slug>/", article)]


urlpatterns = patterns()
policy = Policy.from_toml(os.environ["POLICY"]) if "POLICY" in os.environ else Policy(mode="report")
app = LimitsMiddleware(get_asgi_application(), policy, record=os.environ.get("SIZES"))
