"""Accounts, their tokens and the audit trail. A running server follows each change at once."""

import argparse
import getpass
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from typing import TYPE_CHECKING

from vessel_tumor.cli.shared import Commands, open_workspace, operator, studies, visit_workspace
from vessel_tumor.cli.terminal import print_table
from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.store.accounts.audit import AuditEntry
from vessel_tumor.store.accounts.roles import Role

if TYPE_CHECKING:
    from vessel_tumor.store.accounts.store import Account, Accounts

ROLES = {str(role): role for role in Role}


def _read_password() -> str:
    """Ask for a password, or read it from standard input. It is never an argument, which others could see."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n").removeprefix("\N{BYTE ORDER MARK}")
    password = getpass.getpass()
    if password != getpass.getpass("Again: "):
        raise Refusal("The two passwords differ.")
    return password


def list_accounts(args: argparse.Namespace) -> int:
    with visit_workspace(args) as workspace:
        accounts, tokens = workspace.accounts.all(), workspace.accounts.tokens()
        locked = workspace.accounts.locked()
    rows: list[list[object]] = [["name", "role", "logins", "personal tokens", "state"]]
    for account in accounts:
        own = [token for token in tokens if token.account == account]
        personal = [f"{token.id} (until {token.last_day})" for token in own if token.kind != "login"]
        state = "locked" if account in locked else "open"
        rows.append([account.name, account.role, len(own) - len(personal), ", ".join(personal), state])
    print_table(rows)
    return 0


def add(args: argparse.Namespace) -> int:
    workspace = open_workspace(args)
    account = workspace.accounts.add(args.name, ROLES[args.role], _read_password())
    workspace.audit.record(operator(), "added account", account.name, args.role)
    print(f"Added {account.name} as {account.role}. Everyone must sign in to the server of {workspace.folder}.")
    return 0


@contextmanager
def _changing(args: argparse.Namespace, action: str, detail: str = "") -> Iterator[tuple["Accounts", "Account"]]:
    """Give the named account to change, and then record the change in the audit trail."""
    with visit_workspace(args) as workspace:
        account = workspace.accounts.get(args.name)
        yield workspace.accounts, account
        workspace.audit.record(operator(), action, account.name, detail)


def set_role(args: argparse.Namespace) -> int:
    with _changing(args, "changed role", args.role) as (accounts, account):
        accounts.set_role(account, ROLES[args.role])
    print(f"{account.name} is now {args.role}.")
    return 0


def set_password(args: argparse.Namespace) -> int:
    with _changing(args, "changed password") as (accounts, account):
        accounts.set_password(account, _read_password())
    print(f"{account.name} has a new password. Their logins and tokens are revoked.")
    return 0


def unlock(args: argparse.Namespace) -> int:
    with _changing(args, "unlocked account") as (accounts, account):
        accounts.unlock(account)
    print(f"{account.name} may sign in again as {account.role}, with the password that they had.")
    return 0


def remove(args: argparse.Namespace) -> int:
    with _changing(args, "removed account") as (accounts, account):
        accounts.remove(account)
    print(f"Removed {account.name}. Their labels stay.")
    return 0


def make_token(args: argparse.Namespace) -> int:
    with _changing(args, "made token") as (accounts, account):
        secret = accounts.new_token(account, "address" if args.url else "personal", args.days)
    print(f"{args.url.rstrip('/')}/u/{secret}" if args.url else secret)
    return 0


def revoke(args: argparse.Namespace) -> int:
    with _changing(args, "revoked tokens") as (accounts, account):
        tokens = [one for one in accounts.tokens() if one.account == account and args.id in (None, one.id)]
        if args.id is not None and not tokens:
            raise NotFound(f"{account.name} has no token {args.id}. `vessel-tumor users list` gives the numbers.")
        accounts.revoke(tokens)
    print(f"Revoked {len(tokens)} of {account.name}'s logins and tokens.")
    return 0


def audit(args: argparse.Namespace) -> int:
    with visit_workspace(args) as workspace:
        account = workspace.accounts.find(args.user)
        user = account.name if account else args.user
        entries = workspace.audit.latest(args.last, user, args.subject, str(args.since or ""))
    if args.json:
        print(json.dumps([entry._asdict() for entry in entries]))
    else:
        print_table([AuditEntry._fields[1:], *(entry[1:] for entry in entries)])
    return 0


def register(commands: Commands) -> None:
    actions = commands.add_parser("users", help="manage accounts and tokens").add_subparsers(required=True)
    actions.add_parser("list", parents=[studies], help="list the accounts").set_defaults(run=list_accounts)

    def action(name: str, run: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, parents=[studies], help=purpose)
        command.add_argument("name", metavar="NAME")
        command.set_defaults(run=run)
        return command

    command = action("add", add, "add an account; the password is asked for, or read from standard input")
    command.add_argument("--role", required=True, choices=ROLES)
    action("role", set_role, "change an account's role").add_argument("--role", required=True, choices=ROLES)
    action("password", set_password, "set a new password, and revoke the account's tokens")
    action("unlock", unlock, "open an account that a restore or a repair has locked")
    action("remove", remove, "remove an account")
    command = action("token", make_token, "print a new personal token")
    command.add_argument("--url", metavar="SERVER", help="print it as a personal address of this server, for Slicer")
    command.add_argument("--days", type=float, default=90, help="how long it lasts (default: 90)")
    command = action("revoke", revoke, "revoke all of an account's logins and tokens")
    command.add_argument("--id", type=int, help="only the token with this number")

    command = commands.add_parser("audit", parents=[studies], help="show who saw, changed or promoted what")
    command.add_argument("--user", default="", metavar="NAME")
    command.add_argument("--subject", "--case", default="", help="a case id, a model or an account")
    command.add_argument("--since", type=date.fromisoformat, metavar="YYYY-MM-DD", help="in UTC")
    command.add_argument("--last", type=int, default=1000, metavar="N", help="at most N entries; -1 for all")
    command.add_argument("--json", action="store_true", help="print JSON in place of a table")
    command.set_defaults(run=audit)
