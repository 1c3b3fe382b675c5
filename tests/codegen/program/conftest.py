from programs import build  # noqa: F401
