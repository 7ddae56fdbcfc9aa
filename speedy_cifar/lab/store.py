"""Finished runs in SQLite or PostgreSQL, and the locks by which workers share out the rest.

A claim on a job is a lock that dies with its process: a file lock, or PostgreSQL's advisory lock.
So a killed worker's job is free at once, and there is no heartbeat to tune.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import optuna
import sqlalchemy as sql

from speedy_cifar.lab.common import FORMAT
from speedy_cifar.messages import BadInput, brief, counted, say
from speedy_cifar.runs.records import check_record, digest

RUNS = sql.Table(
    "speedy_runs",
    sql.MetaData(),
    sql.Column("key", sql.String(32), primary_key=True),
    sql.Column("format", sql.Integer, nullable=False),
    sql.Column("record", sql.Text, nullable=False),
)


def _record(row: sql.Row[Any]) -> dict[str, Any] | None:
    """None for a damaged run, which is then made again if it is wanted."""
    if type(row.format) is int and row.format > FORMAT:
        raise BadInput("this study is in a newer format; update speedy-cifar")
    try:
        record = json.loads(row.record)
        check_record(record, "seed" if "diverged" in record else "seed accuracy flops")
    except (ValueError, TypeError) as error:
        _say_once(f"The stored run {row.key} is not whole ({error}), and is passed over.")
        return None
    return record


_say_once = functools.cache(say)


@contextlib.contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except sql.exc.DBAPIError as error:
        problem = brief(error.orig or error)
        raise OSError(f"the database failed ({problem}); the same command resumes") from error


class Store:
    def __init__(self, folder: Path, url: str | None = None) -> None:
        self.locks, self.shared = folder / ".locks", url is not None
        self.locks.mkdir(parents=True, exist_ok=True)
        self.options: dict[str, Any] = {"timeout": 60}
        self.url = sql.URL.create("sqlite", database=str(folder / "study.db"))
        if url is not None:
            try:
                self.url = sql.make_url(url)
                if not self.url.drivername.startswith("postgres"):
                    raise ValueError(url)
            except (sql.exc.ArgumentError, ValueError):
                raise BadInput("--storage must be postgresql://USER@HOST/DATABASE") from None
            self.url = self.url.set(drivername="postgresql+psycopg")
            # The keep-alive frees the locks of a machine that vanishes without closing its socket.
            self.options = {"connect_timeout": 10, "options": "-c tcp_keepalives_idle=60"}
        engine = sql.create_engine(
            self.url,
            connect_args=self.options,
            isolation_level="AUTOCOMMIT",
            poolclass=sql.NullPool,
        )
        try:
            self.connection = engine.connect()
            with self.lock("set-up"):
                RUNS.create(self.connection, checkfirst=True)
        except sql.exc.DBAPIError as error:
            where = self.url.set(query={}).render_as_string(hide_password=True)
            problem = brief(error.orig or error)
            raise BadInput(f"cannot use {where} ({problem}); check --storage") from error

    @contextlib.contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Yields whether the lock was had, which with `wait` it always is."""
        with contextlib.ExitStack() as held:
            if self.shared:
                number = sql.cast(int(digest(name)[:15], 16), sql.BigInteger)
                take = sql.func.pg_advisory_lock if wait else sql.func.pg_try_advisory_lock
                got = self.connection.scalar(sql.select(take(number))) is not False
                if got:
                    release = sql.select(sql.func.pg_advisory_unlock(number))
                    held.callback(self.connection.execute, release)
            else:
                got = False
                with contextlib.suppress(filelock.Timeout):
                    held.enter_context(
                        filelock.FileLock(self.locks / digest(name), -1 if wait else 0)
                    )
                    got = True
            yield got

    def get(self, key: str) -> dict[str, Any] | None:
        row = self.connection.execute(RUNS.select().where(RUNS.c.key == key)).first()
        return _record(row) if row else None

    def records(self) -> list[dict[str, Any]]:
        return list(filter(None, map(_record, self.connection.execute(RUNS.select()))))

    def once(self, key: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The record under `key`, from `run` if nobody has made it yet."""
        with self.lock(key):
            if (record := self.get(key)) is None:
                record = run()
                row = {"key": key, "format": FORMAT, "record": json.dumps(record)}
                self.connection.execute(RUNS.delete().where(RUNS.c.key == key))
                self.connection.execute(RUNS.insert().values(row))
        return record

    def share_out(
        self, label: str, jobs: Sequence[str], do: Callable[[int], Any], done: Any = None
    ) -> None:
        """Return when every job is done, by any worker. By default a job is a stored run's key."""
        done = done or (lambda i: self.get(jobs[i]) is not None)
        left = [i for i in counted(range(len(jobs)), "Looking up") if not done(i)]
        started, to_do = time.perf_counter(), len(left)
        while left:
            for i in list(left):
                with self.lock(f"job {jobs[i]}", wait=False) as ours:
                    if not ours:
                        continue
                    if not done(i):
                        do(i)
                left.remove(i)
                seconds = (time.perf_counter() - started) * len(left) / (to_do - len(left))
                say(f"{label}: {len(jobs) - len(left)} of {len(jobs)} done, {seconds:,.0f} s left")
            time.sleep(0.5 if left else 0)

    def optuna_storage(self) -> optuna.storages.RDBStorage:
        url = self.url.render_as_string(hide_password=False)
        with self.lock("set-up"):
            return optuna.storages.RDBStorage(url, engine_kwargs={"connect_args": self.options})
