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

import main
from lab.common import FORMAT, digest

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
        raise main.BadInput("this study is in a newer format; update speedy-cifar")
    try:
        record = json.loads(row.record)
        main._check_record(record, "seed" if "diverged" in record else "seed accuracy flops")
    except (ValueError, TypeError) as error:
        _say_once(f"The stored run {row.key} is not whole ({error}), and is passed over.")
        return None
    return record


_say_once = functools.cache(main.say)


@contextlib.contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except sql.exc.DBAPIError as error:
        problem = main.brief(error.orig or error)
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
                raise main.BadInput("--storage must be postgresql://USER@HOST/DATABASE") from None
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
            problem = main.brief(error.orig or error)
            raise main.BadInput(f"cannot use {where} ({problem}); check --storage") from error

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

    def items(self) -> list[tuple[str, dict[str, Any]]]:
        found = [(row.key, _record(row)) for row in self.connection.execute(RUNS.select())]
        return [(key, record) for key, record in found if record is not None]

    def once(
        self,
        key: str,
        run: Callable[[], dict[str, Any]],
        stands: Callable[[dict[str, Any]], bool] = lambda _: True,
    ) -> dict[str, Any]:
        """The record under `key`, from `run` if nobody has made one that `stands`."""
        with self.lock(key):
            if (record := self.get(key)) is None or not stands(record):
                record = run()
                row = {"key": key, "format": FORMAT, "record": json.dumps(record)}
                self.connection.execute(RUNS.delete().where(RUNS.c.key == key))
                self.connection.execute(RUNS.insert().values(row))
        return record

    def share_out(
        self, label: str, jobs: Sequence[str], done: Callable[[int], bool], do: Callable[[int], Any]
    ) -> None:
        """Return when every job is done, by this worker or by any other."""
        left = [i for i in main.counted(range(len(jobs)), "Looking up") if not done(i)]
        started, to_do = time.perf_counter(), len(left)
        if left:
            main.progress(label, 0, to_do, started)
        while left:
            for i in list(left):
                with self.lock(f"job {jobs[i]}", wait=False) as ours:
                    if not ours:
                        continue
                    if not done(i):
                        do(i)
                left.remove(i)
                so_far = f"{label}: {len(jobs) - len(left)} of {len(jobs)} done"
                main.progress(so_far, to_do - len(left), to_do, started, log=True)
            time.sleep(0.5 if left else 0)

    def optuna_storage(self) -> optuna.storages.RDBStorage:
        url = self.url.render_as_string(hide_password=False)
        with self.lock("set-up"):
            return optuna.storages.RDBStorage(url, engine_kwargs={"connect_args": self.options})
