"""Writing a plan's files to a destination, with the processes in step."""

import contextlib
import json
from collections.abc import Mapping

from ..._meta.errors import WriteError, printable
from ..._meta.processes import Team
from ..moving.execute import execute
from ..moving.schedule import Schedule
from .commit import Commit, Ticket, read_journal
from .destination import Destination
from .names import FileNames
from .plan import SavePlan
from .schedule import Round, files_of
from .writer import CreateFile, Writer


def store(
    plan: SavePlan,
    scheduled: Schedule[Round],
    team: Team,
    destination: Destination,
    names: FileNames,
    beside: Mapping[str, bytes],
    *,
    overwrite: bool,
    progress: bool | None,
) -> None:
    """Each process writes its own files. Only the leader begins, commits and clears up."""
    commit = Commit(
        destination.sink,
        names,
        plan.files,
        beside,
        overwrite=overwrite,
        is_one_file=destination.is_one_file,
    )
    with contextlib.closing(commit):
        message = ""
        with team.in_step(), destination.writing():
            if team.is_leader:
                message = json.dumps(commit.begin())
        ticket = Ticket(*json.loads(team.from_leader(message)))
        with team.in_step(), destination.writing():
            if not team.is_leader and files_of(team.own_process, plan.files, team):
                _require_shared(destination, names, ticket)

        create = _creator(plan, destination, names, ticket)
        try:
            with team.in_step(), destination.writing(), contextlib.ExitStack() as open_files:
                execute(scheduled, Writer(plan, team, create, open_files), progress)
        except BaseException:
            # A file appears in a store when it is closed, which must be before the clearing up.
            team.all_agree("")
            raise
        with team.in_step(), destination.writing():
            if team.is_leader:
                commit.finish(ticket)


def _require_shared(destination: Destination, names: FileNames, ticket: Ticket) -> None:
    # A listing has NFS ask its server again, where it may remember that a name was absent.
    journal = read_journal(destination.sink, names, destination.sink.names())
    if journal is None or journal.token != ticket.token:
        raise WriteError(
            "the processes do not share the folder; save to one that all of them see, such as a "
            f"bucket or a network disk, and not to {printable(destination.address)}"
        )


def _creator(
    plan: SavePlan, destination: Destination, names: FileNames, ticket: Ticket
) -> CreateFile:
    stream_names = ticket.stream_names(names, len(plan.files))
    by_file = {file.name: name for file, name in zip(plan.files, stream_names, strict=True)}
    return lambda name: destination.sink.create(by_file[name])
