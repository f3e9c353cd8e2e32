"""Processes that can be killed, started again, and given a full disk."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
import redis

from tests.support.needs import need
from tests.support.smtp import free_port


class Service:
    """`start` returns a Process, and `answers` says whether the service is at work."""

    as_its_user = ()

    def __init__(self, name, start, answers):
        self.name, self._start, self._answers = name, start, answers
        self.process, self.up, self.kills, self.crashes = None, False, 0, 0
        self.lives = []

    def revive(self):
        """Start it unless it is running, as systemd would. Returns whether it is at work."""
        self._notice_exit()
        if not self.process:
            self.process = self._start()
            self.lives.append(self.process)
        answers = self._answers(self)
        self.up |= answers
        return answers

    def kill(self):
        self._notice_exit()
        if self.process:
            self.up, family = False, self.pids()
            self.process.kill()
            self._kill_detached(family)
            self.process = None
            self.kills += 1

    def limit_files(self, size):
        """Writes beyond this many bytes of any file fail. Its log is such a file too."""
        for pid in self.pids():
            limit = ["prlimit", f"--pid={pid}", f"--fsize={size}:"]
            done = subprocess.run([*self.as_its_user, *limit], capture_output=True, text=True)
            assert done.returncode == 0 or pid not in self.pids(), done.stderr

    def pids(self):
        """Its own, and its children's."""
        if not self.process or self.process.popen.poll() is not None:
            return []
        found = [self.process.popen.pid]
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(stat.read_text().rpartition(")")[2].split()[1]) == found[0]:
                    found.append(int(stat.parent.name))
        return found

    def _notice_exit(self):
        if self.process and self.process.popen.poll() is not None:
            # One that cannot start yet may say so and exit. One that was at work has no excuse.
            self.crashes += self.up
            self.process, self.up = None, False

    def _kill_detached(self, family):
        """An agent's jobs are meant to outlive it."""


class PostgreSQL(Service):
    def __init__(self, spawn):
        self._programs, self._spawn, self._port = _postgresql_programs(), spawn, free_port()
        self.url = f"postgresql://gpuledger@127.0.0.1:{self._port}/postgres"
        # Apart from the other files, because its user must be able to reach it.
        self._folder = tempfile.mkdtemp(prefix="gpuledger-chaos-postgresql-")
        self.as_its_user = ["env", f"--chdir={self._folder}"]
        if os.geteuid() == 0:  # which PostgreSQL refuses to be
            user = pwd.getpwnam("nobody")
            os.chown(self._folder, user.pw_uid, user.pw_gid)
            ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
            self.as_its_user += ["setpriv", *ids]
        super().__init__("PostgreSQL", self._serve, self._takes_queries)

    def __enter__(self):
        options = ["--username=gpuledger", "--auth=trust", "--encoding=UTF8", "--no-locale"]
        command = [*self.as_its_user, self._programs / "initdb", "-D", "data", "--no-sync"]
        subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
        return self

    def __exit__(self, *exception):
        if self.process:  # gently, so that it gives its shared memory back
            self.process.popen.send_signal(signal.SIGQUIT)
            self.process.popen.wait()
        shutil.rmtree(self._folder)

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, connect_timeout=10)

    def copy_from(self, url):
        dump = [self._programs / "pg_dump", "--no-owner", "--no-privileges", url]
        script = subprocess.run(dump, check=True, stdout=subprocess.PIPE).stdout
        load = [self._programs / "psql", "--no-psqlrc", "-1", "--set=ON_ERROR_STOP=1", self.url]
        subprocess.run(load, input=script, check=True, stdout=subprocess.DEVNULL)

    def _serve(self):
        settings = {
            "port": self._port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "shared_buffers": "32MB",
            "dynamic_shared_memory_type": "mmap",  # or each kill would leave files in /dev/shm
            "recovery_init_sync_method": "syncfs",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return self._spawn(*self.as_its_user, self._programs / "postgres", "-D", "data", *flags)

    def _takes_queries(self, _):
        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False

    def _kill_detached(self, family):
        for pid in family[1:]:  # each backend leads a process group of its own
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _postgresql_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = shutil.which("initdb") or (debian and debian[-1])
    return Path(need(found, "PostgreSQL's initdb")).resolve().parent


class Redis(Service):
    """It saves nothing, so each kill loses every wake-up."""

    def __init__(self, spawn):
        program, port = need(shutil.which("redis-server"), "redis-server"), free_port()
        self.url = f"redis://127.0.0.1:{port}/0"
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        super().__init__("Redis", lambda: spawn(program, *flags), lambda _: bool(self._clients()))

    def waiting_workers(self):
        return sum(client["cmd"] == "brpop" for client in self._clients())

    def _clients(self):
        with suppress(redis.RedisError), redis.Redis.from_url(self.url, socket_timeout=10) as link:
            return link.client_list()
        return []
