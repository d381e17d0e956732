"""Real PostgreSQL, S3 and TLS Redis servers on loopback, and deployments of the shop on them."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from sightrank.storage import schema
from tests.support.processes import RedisServer, Server, eventually, free_port, listening, program, run
from tests.support.shop import Shop

PASSWORD = "not-a-real-password"


@contextmanager
def frozen(*process_ids):
    """The processes hang: their ports still accept, and nothing answers."""

    def send(number):
        for process_id in process_ids:
            with suppress(ProcessLookupError):
                os.kill(process_id, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def _postgres_program(name):
    """Debian keeps the server's programs off the path."""
    packaged = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return str(packaged[-1]) if packaged else program(name)


class Postgres:
    """It sorts text by English rules, as hosted servers do, where SQLite sorts by bytes."""

    def __init__(self):
        initdb = _postgres_program("initdb")
        self.port = free_port()
        # PostgreSQL will not run as root, and its own user cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="sightrank-postgres-"))
        self._as_owner = {"cwd": self._folder, "user": "postgres" if os.geteuid() == 0 else None}
        shutil.chown(self._folder, self._as_owner["user"] or os.geteuid())
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = "-D data -U sightrank -A scram-sha-256 --pwfile password -E UTF8 --no-sync --locale C"
        subprocess.run(
            [initdb, *options.split(), "--locale-provider=icu", "--icu-locale=en-US"],
            check=True,
            stdout=subprocess.DEVNULL,
            **self._as_owner,
        )
        self.start()

    def url(self, name):
        return f"postgresql://sightrank:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _connect(self):
        return psycopg.connect(self.url("postgres"), autocommit=True)

    def start(self):
        def answers():
            with suppress(psycopg.OperationalError), self._connect():
                return True

        self._process = subprocess.Popen(
            [
                _postgres_program("postgres"),
                "-D",
                "data",
                "-h",
                "127.0.0.1",
                "-k",
                "",
                f"-p{self.port}",
                "-F",
            ],
            stderr=subprocess.DEVNULL,
            **self._as_owner,
        )
        eventually(answers, 60)

    def create(self, copy_of="template1"):
        """The URL of a new database, which is empty unless it copies the one at another URL."""
        name = f"test_{secrets.token_hex(4)}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {copy_of.rpartition('/')[2]}")
        return self.url(name)

    def _crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    @contextmanager
    def down(self):
        self._crash()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def hung(self):
        with self._connect() as connection, frozen(self._process.pid):
            backends = connection.execute("SELECT pid FROM pg_stat_activity").fetchall()
            with frozen(*(process_id for (process_id,) in backends)):
                yield

    def remove(self):
        self._crash()
        shutil.rmtree(self._folder)


class S3:
    """SeaweedFS. `variables` leave a client no reason to look anywhere else for credentials."""

    def __init__(self, folder):
        ports = set()
        while len(ports) < 8:
            ports.add(free_port())
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        options = dict(zip(names, ports, strict=True))
        self.variables = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{options['s3.port']}",
        }
        credentials = [{"accessKey": "tester", "secretKey": PASSWORD}]
        identity = {
            "name": "tester",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options |= {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 200,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.process = subprocess.Popen(
            [program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            eventually(lambda: listening(options["s3.port"]), 90)
            eventually(self._make_bucket, 90)
        except BaseException:
            self.kill()
            raise

    def _make_bucket(self):
        """An administrator's first write makes it, and the second waits out the server's warm-up."""
        config = {name.lower(): value for name, value in self.variables.items()}
        with suppress(BaseError, OSError):
            store = S3Store("ads", client_options={"allow_http": True}, **config)
            return [store.put(key, b"write") for key in ("first", "second")]

    def kill(self):
        self.process.kill()
        self.process.wait()


def tls_redis(folder):
    """Its `url` has the password, and trusts a certificate made for this server alone."""
    key, certificate, port = folder / "redis.key", folder / "redis.crt", free_port()
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    files = ["--tls-key-file", key, "--tls-cert-file", certificate]
    server = RedisServer(
        folder, "--tls-port", port, "--tls-auth-clients", "no", "--requirepass", PASSWORD, *files
    )
    server.url = f"rediss://:{PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
    return server


@dataclass
class Site:
    """A deployment of the shop. With a file store of its own, no two of its processes share a folder."""

    shop: Shop
    settings: dict = field(default_factory=dict)
    servers: list = field(default_factory=list)

    def _folder(self):
        shared = "storage_url" not in self.settings
        return self.shop.folder if shared else tempfile.mkdtemp(dir=self.shop.folder.parent)

    @cached_property
    def workspace(self):
        return self.shop.workspace(**self.settings)

    def move_to(self, **settings):
        """Copies the trained shop's rows and files to other stores."""
        source = self.shop.workspace()
        self.settings |= settings
        with self.workspace.database.connect() as connection:
            for table in schema.metadata.sorted_tables:
                connection.execute(table.delete())
                if rows := source.database.rows(table.select()):
                    connection.execute(table.insert(), [row._asdict() for row in rows])
        for file in (*source.files.list("bundles"), *source.files.list("creatives")):
            self.workspace.files.write(file.key, source.files.local(file.key))
        return self

    def start(self, *arguments, **settings):
        """A server that may not be listening yet."""
        defaults = {"uploads_per_second": 10_000, "metrics_folder": self.shop.folder.parent}
        settings = defaults | self.settings | settings
        self.servers.append(Server(self._folder(), self.shop.key, *arguments, **settings))
        return self.servers[-1]

    def serve(self, *arguments, **settings):
        return self.start(*arguments, **settings).wait()

    def run(self, *arguments, **settings):
        return run(self._folder(), *arguments, **(self.settings | settings))

    def close(self):
        for server in self.servers:
            with suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
            server.process.wait()
            server.http.close()
        self.workspace.database.engine.dispose()
