"""A database's URL. Nothing here quotes it, since it may have a password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ....errors import CommandError

_FORM = re.compile(r"postgres(ql)?://([^@/?]*@)?[^@]*")
_DEFAULTS = {
    "application_name": "tokenkeep",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
}


def parameters_of(url: str) -> dict[str, Any]:
    """For `psycopg.connect`. After a stray `@` or `/`, part of the password would be a host, and in error messages."""
    problem = CommandError(
        "the store's URL must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any of `@ / ? %` and space in the password percent-encoded, and only parameters that libpq knows"
    )
    if not _FORM.fullmatch(url):
        raise problem
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise problem from None
    if not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):  # with no host, the password is taken for the port
        raise problem
    return _DEFAULTS | given | {"client_encoding": "utf8"}


def without_password(url: str) -> str:
    given = parameters_of(url)
    user = f"{given['user']}@" if "user" in given else ""
    port = f":{given['port']}" if "port" in given else ""
    return f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
