"""Accounts and their tokens. Only hashes are stored, in a file that only its owner may read."""

import hashlib
import secrets
import sqlite3
import threading
import time
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.database import Database
from vessel_tumor.store.labels.record import SHARED_IDS

FORMATS = {
    1: (
        # A removed account keeps its row, without a password, for the spelling that its labels bear.
        "CREATE TABLE accounts (key TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL, password TEXT)",
        "CREATE TABLE tokens (id INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT UNIQUE, account TEXT, kind TEXT, "
        "expires REAL)",
    ),
    2: ("ALTER TABLE accounts ADD COLUMN locked INTEGER NOT NULL DEFAULT 0",),
}
# An `address` is a personal token that was made to be part of the server's address.
Kind = Literal["login", "personal", "address"]
LOGIN_SECONDS = 12 * 3600
PERSONAL_DAYS, MOST_PERSONAL_DAYS = 90, 730
MOST_TOKENS_OF_A_KIND = 100
SHORTEST_PASSWORD, LONGEST_PASSWORD = 12, 1024
LONGEST_NAME = 100
# In case two changes share one of the file system's time stamps.
REREAD_SECONDS = 2

_hasher = PasswordHasher()
# Each hash takes 64 MiB.
_hashing = threading.BoundedSemaphore(2)


class Account(NamedTuple):
    name: str
    role: Role


class Token(NamedTuple):
    id: int
    account: Account
    kind: Kind
    expires: float

    @property
    def last_day(self) -> date:
        return datetime.fromtimestamp(self.expires, UTC).date()


def key_of(name: str) -> str:
    """Return the key of an account's name, which ignores case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).encode(errors="replace").decode()


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _normalise(password: str) -> bytes:
    # Keyboards differ in how they compose accents.
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


def _hash_password(password: str) -> str:
    if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
        raise Refusal(f"A password needs {SHORTEST_PASSWORD} to {LONGEST_PASSWORD} characters.")
    with _hashing:
        return _hasher.hash(_normalise(password))


@cache
def _nobodys_hash() -> str:
    return _hash_password(secrets.token_hex())


class Accounts:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._in_use, self._read_for = False, tuple[object, ...]()
        self._tokens: dict[str, Token] = {}

    @cached_property
    def _database(self) -> Database:
        return Database(self._path, FORMATS, mode=0o600)

    def catch_up(self) -> None:
        """Take in what another process has changed. Cheap enough for every request."""
        try:
            found = self._path.stat()
        except FileNotFoundError:
            self._tokens, self._read_for = {}, ()
            return
        state = (found.st_mtime_ns, found.st_size, time.monotonic() // REREAD_SECONDS)
        if state != self._read_for:
            # The file is made with the first account, so one that holds none has lost them.
            self._in_use = True
            query = "SELECT digest, id, name, role, kind, expires FROM tokens JOIN accounts ON account = key"
            self._tokens = {
                digest: Token(number, Account(name, Role[role]), kind, expires)
                for digest, number, name, role, kind, expires in self._database.read(query)
            }
            self._read_for = state

    @property
    def in_use(self) -> bool:
        """Whether there were accounts at the last `catch_up`. Once true it stays so, even if the file goes."""
        return self._in_use

    def token(self, secret: str) -> Token | None:
        """Return the unexpired token with this secret, as of the last `catch_up`."""
        found = self._tokens.get(_digest(secret))
        return found if found and found.expires > time.time() else None

    def tokens(self) -> list[Token]:
        self.catch_up()
        return sorted(token for token in self._tokens.values() if token.expires > time.time())

    def all(self) -> list[Account]:
        query = "SELECT name, role FROM accounts WHERE password IS NOT NULL ORDER BY key"
        return [Account(name, Role[role]) for name, role in self._database.read(query)] if self._path.exists() else []

    def locked(self) -> list[Account]:
        """Return the accounts that cannot be used until an admin opens them."""
        query = "SELECT name, role FROM accounts WHERE password IS NOT NULL AND locked ORDER BY key"
        return [Account(name, Role[role]) for name, role in self._database.read(query)] if self._path.exists() else []

    def find(self, name: str) -> Account | None:
        return next((account for account in self.all() if key_of(account.name) == key_of(name)), None)

    def get(self, name: str) -> Account:
        if not (account := self.find(name)):
            raise NotFound(f"There is no account {name!r}.")
        return account

    def add(self, name: str, role: Role, password: str) -> Account:
        """Create an account. A removed one's name may be used again, and keeps the spelling that its labels bear."""
        name = " ".join(unicodedata.normalize("NFC", name).split())
        if not (0 < len(name) <= LONGEST_NAME and name.isprintable()) or ":" in name or key_of(name) in SHARED_IDS:
            raise Refusal(
                f"A name has 1 to {LONGEST_NAME} printable characters and no colon, "
                f"and is not {' or '.join(SHARED_IDS)}."
            )
        statement = """
            INSERT INTO accounts (key, name, role, password) VALUES (?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET role = excluded.role, password = excluded.password WHERE password IS NULL"""
        hashed = _hash_password(password)
        with self._database.writing() as connection:
            if not connection.execute(statement, (key_of(name), name, role.name, hashed)).rowcount:
                raise Conflict(f"The account {name!r} exists.")
        return self.get(name)

    def set_role(self, account: Account, role: Role) -> None:
        self._database.write("UPDATE accounts SET role = ? WHERE key = ?", role.name, key_of(account.name))
        self._read_for = ()

    def lock_all(self) -> None:
        """Lock every account and revoke every token, when it is not known which have been removed or revoked since."""
        with self._database.writing() as connection:
            connection.execute("UPDATE accounts SET locked = 1 WHERE password IS NOT NULL")
            connection.execute("DELETE FROM tokens")
        self._read_for = ()

    def unlock(self, account: Account) -> None:
        self._database.write("UPDATE accounts SET locked = 0 WHERE key = ?", key_of(account.name))

    def set_password(self, account: Account, password: str) -> None:
        """Replace the password, which also opens a locked account."""
        self._replace_password(account, _hash_password(password))

    def remove(self, account: Account) -> None:
        self._replace_password(account, None)

    def _replace_password(self, account: Account, hashed: str | None) -> None:
        """Store the hash and revoke the account's tokens, which whoever knew the old password may have made."""
        with self._database.writing() as connection:
            statement = "UPDATE accounts SET password = ?, locked = 0 WHERE key = ? AND password IS NOT NULL"
            connection.execute(statement, (hashed, key_of(account.name)))
            connection.execute("DELETE FROM tokens WHERE account = ?", (key_of(account.name),))
        self._read_for = ()

    def password_stamp(self, name: str) -> str:
        """Return a text that changes whenever the name's password is set, by any process."""
        return _digest(repr(self._database.read("SELECT password FROM accounts WHERE key = ?", key_of(name))))

    def verified(self, name: str, password: str) -> Account | None:
        """Return the account, if the password opens it.

        Takes as long for an unknown or locked one as for a wrong password.
        """
        query = "SELECT name, role, password FROM accounts WHERE key = ? AND NOT locked"
        rows = self._database.read(query, key_of(name))
        name, role, hashed = rows[0] if rows else ("", "", None)
        expected = hashed or _nobodys_hash()
        with _hashing, suppress(VerificationError):
            _hasher.verify(expected, _normalise(password))
            return Account(name, Role[role])
        return None

    def new_token(self, account: Account, kind: Kind, days: float = PERSONAL_DAYS) -> str:
        """Create a token and return its secret, which cannot be shown again."""
        if not 0 < days <= MOST_PERSONAL_DAYS:
            raise Refusal(f"A token may last up to {MOST_PERSONAL_DAYS} days.")
        if account in self.locked():
            raise Conflict(f"The account {account.name!r} is locked. `vessel-tumor users unlock` opens it.")
        secret, seconds = secrets.token_hex(24), LOGIN_SECONDS if kind == "login" else days * 24 * 3600
        with self._database.writing() as connection:
            statement = "INSERT INTO tokens SELECT NULL, ?, key, ?, ? FROM accounts WHERE key = ? AND password NOT NULL"
            connection.execute(statement, (_digest(secret), kind, time.time() + seconds, key_of(account.name)))
            _forget_old_tokens(connection, account, kind)
        self._read_for = ()
        return secret

    def revoke(self, tokens: list[Token]) -> None:
        with self._database.writing() as connection:
            connection.executemany("DELETE FROM tokens WHERE id = ?", [(token.id,) for token in tokens])
        self._read_for = ()


def _forget_old_tokens(connection: sqlite3.Connection, account: Account, kind: Kind) -> None:
    statement = """
        DELETE FROM tokens WHERE expires < ? OR id IN
        (SELECT id FROM tokens WHERE account = ? AND kind = ? ORDER BY id DESC LIMIT -1 OFFSET ?)"""
    connection.execute(statement, (time.time(), key_of(account.name), kind, MOST_TOKENS_OF_A_KIND))
