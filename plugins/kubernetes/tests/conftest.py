"""The lab's cluster as an administrator sees it, and a proxy in front of it that misbehaves."""

import asyncio
import contextlib
import fcntl
import json
import os
import ssl
from pathlib import Path
from tempfile import TemporaryFile

import aiohttp
import pytest
import yaml
from aiohttp import web

from asyncjobx import AppDef, LogLine, Notice, Role, Runner, StatusChange

DEADLINE = 180
WORKERS = 6
# These wait longest, for the Job controller's pauses before each restart.
FIRST = ("test_interruptions", "test_life_cycle", "test_whole_way", "test_conformance")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Tests mostly wait for kubelet and the Job controller, so they overlap. `-n0` stops that."""
    on_cluster = "kubernetes" in os.environ.get("ASYNCJOBX_TEST_SERVICES", "").split()
    chosen = getattr(config.option, "numprocesses", 0) is not None
    if on_cluster and not (chosen or config.option.usepdb or hasattr(config, "workerinput")):
        config.option.numprocesses, config.option.maxschedchunk = WORKERS, 1


def pytest_collection_modifyitems(items):
    """Long tests come first and those without a cluster last, so that the workers end together."""

    def rank(item):
        on_cluster = bool(item.get_closest_marker("service"))
        file = FIRST.index(item.path.stem) if item.path.stem in FIRST else len(FIRST)
        return bool(item.get_closest_marker("alone")), not on_cluster, file

    def kind(item):
        return item.callspec.params.get("controller", "") if hasattr(item, "callspec") else ""

    own = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
    ordered = sorted((item for item in own if not kind(item).startswith("v1beta")), key=rank)
    # The tests of AppWrappers take turns at one schema. Side by side they would idle their workers.
    wrappers = sorted((item for item in own if kind(item).startswith("v1beta")), key=kind)
    span = sum(not rank(item)[1] for item in ordered) * 3 // 4
    for place, item in enumerate(wrappers):
        ordered.insert(place * span // len(wrappers), item)
    others = set(items).difference(own)
    items[:] = [*(item for item in items if item in others), *ordered]


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: runs once all other tests have left the cluster")


@contextlib.contextmanager
def lab_lock(name, mode=fcntl.LOCK_EX):
    with Path(os.environ["ASYNCJOBX_TEST_LAB"], f"{name}.lock").open("w") as file:
        fcntl.flock(file, mode)
        yield file


@pytest.fixture(scope="session")
def cluster_lock():
    """A worker keeps it between tests too, so that none of them is left for after an outage:
    each controller comes back in its own time, up to a minute later."""
    with lab_lock("cluster", fcntl.LOCK_SH) as file:
        yield file


@pytest.fixture
def alone_if_marked(request, cluster_lock):
    if request.node.get_closest_marker("alone"):
        fcntl.flock(cluster_lock, fcntl.LOCK_EX)


class Cluster:
    """One test's namespace, with raw access to it."""

    lock = staticmethod(lab_lock)

    def __init__(self, session, kubeconfig, folder):
        self.session, self.kubeconfig, self.folder = session, kubeconfig, folder
        self.url = kubeconfig["clusters"][0]["cluster"]["server"]
        self.namespace = f"t{os.urandom(5).hex()}"
        self.cfg = {"namespace": self.namespace, "grace_period": 1}
        self.image = os.environ["ASYNCJOBX_TEST_BUSYBOX_IMAGE"]

    def path(self, plural, name="", api="v1"):
        root = "apis" if "/" in api else "api"
        return f"/{root}/{api}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    async def call(self, method, path, body=None, *, missing_ok=False, **query):
        kind = "merge-patch+json" if method == "PATCH" else "json"

        async def answered():
            """The server throttles when it is busy, and while it loads a new kind."""
            async with self.session.request(
                method,
                self.url + path,
                params={"fieldValidation": "Strict", **query},
                data=body and json.dumps(body),
                headers={"Content-Type": f"application/{kind}"},
            ) as reply:
                return reply.status != 429 and (reply.status, await reply.text())

        status, text = await self.until(answered)
        if missing_ok and status == 404:
            return None
        assert status < 300, text
        return json.loads(text)

    async def create(self, plural, name, api="v1", **fields):
        return await self.call(
            "POST", self.path(plural, api=api), {"metadata": {"name": name}, **fields}
        )

    async def list(self, plural, api="v1", **query):
        return (await self.call("GET", self.path(plural, api=api), **query))["items"]

    async def jobs(self):
        return await self.list("jobs", "batch/v1")

    async def dump(self):
        """All that the namespace shows of its apps, but for Secrets."""
        kinds = ("pods", "services", "events", "configmaps")
        return json.dumps([await self.jobs(), *[await self.list(kind) for kind in kinds]])

    async def evict(self, app_id, role="main", replica=0):
        for pod in await self.list("pods", labelSelector=f"asyncjobx/app-id={app_id}"):
            name, notes = pod["metadata"]["name"], pod["metadata"]["annotations"]
            place = notes["asyncjobx/role"], notes["batch.kubernetes.io/job-completion-index"]
            if place == (role, str(replica)) and pod["status"]["phase"] in ("Pending", "Running"):
                body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
                return await self.call("POST", self.path("pods", f"{name}/eviction"), body)
        raise AssertionError(f"{role}[{replica}] has no pod to evict")

    async def restore(self, kind, plural="jobs", cut_after=None):
        """Launches the app `old` as commit 0d3ee57 did, and returns its definition."""
        saved = Path(__file__).with_name("released") / f"{kind}.json"
        objects = json.loads(
            saved.read_text().replace('pace": "default', f'pace": "{self.namespace}')
        )
        service = await self.call("POST", self.path("services"), objects[0])
        owners = []
        for workload in objects[1:cut_after]:
            workload["spec"] |= {"suspend": True} if cut_after else {}
            made = await self.call("POST", self.path(plural, api=workload["apiVersion"]), workload)
            owner = {key: made["metadata"][key] for key in ("name", "uid")}
            owners.append(owner | {key: made[key] for key in ("apiVersion", "kind")})
        if not cut_after:
            patch = {"metadata": {"ownerReferences": owners}}
            await self.call("PATCH", self.path("services", service["metadata"]["name"]), patch)
        names = ["main", "helper"][: len(objects) - 1]
        roles = [self.role("echo started; sleep 900", name) for name in names]
        return AppDef("old", roles, metadata={"team": "a"})

    async def until(self, probe):
        pause = 0.1  # it grows, as the probes of long waits would keep the server busy
        async with asyncio.timeout(DEADLINE):
            while not (result := await probe()):
                await asyncio.sleep(pause)
                pause = min(pause * 1.3, 1)
        return result

    async def until_none(self, plural, **query):
        async def none():
            return not await self.list(plural, **query)

        await self.until(none)

    async def until_evicted_pods_are_gone(self):
        async def gone():
            pods = await self.list("pods")
            return not any("deletionTimestamp" in pod["metadata"] for pod in pods)

        await self.until(gone)

    def write_kubeconfig(self, *, server=None, user=None):
        config = json.loads(json.dumps(self.kubeconfig))
        config["contexts"][0]["context"]["namespace"] = self.namespace
        config["clusters"][0]["cluster"]["server"] = server or self.url
        if user is not None:
            config["users"][0]["user"] = user
        path = self.folder / f"kubeconfig-{os.urandom(3).hex()}"
        path.write_text(json.dumps(config))
        return str(path)

    async def account(self, name, rules):
        """A token that may do no more than `rules` say: {resource: verbs}."""
        rbac = "rbac.authorization.k8s.io/v1"
        await self.create("serviceaccounts", name)
        rules = [
            {"apiGroups": ["", "batch"], "resources": [r], "verbs": v} for r, v in rules.items()
        ]
        await self.create("roles", name, rbac, rules=rules)
        subject = {"kind": "ServiceAccount", "name": name, "namespace": self.namespace}
        await self.create(
            "rolebindings", name, rbac, subjects=[subject], roleRef={"kind": "Role", "name": name}
        )
        attributes = {
            "namespace": self.namespace,
            "resource": rules[0]["resources"][0],
            "verb": rules[0]["verbs"][0],
        }
        user = f"system:serviceaccount:{self.namespace}:{name}"
        review = {"spec": {"user": user, "resourceAttributes": attributes}}

        async def allowed():
            path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
            return (await self.call("POST", path, review))["status"]["allowed"]

        await self.until(allowed)
        reply = await self.call("POST", self.path("serviceaccounts", f"{name}/token"), {"spec": {}})
        return reply["status"]["token"]

    def role(self, script, name="main", **fields):
        return Role(name, **{"image": self.image, **fields}, entrypoint="sh", args=["-c", script])

    def app(self, script, **fields):
        return AppDef("test", [self.role(script, **fields)])

    def runner(self, home=False, **cfg):
        """By default with no home, so that all it knows comes from the cluster."""
        options = {**self.cfg, **cfg}
        helped = {"helper_image": self.image, **options}
        schedulers = {"kubernetes": helped, "kubernetes_mcad": options}
        return Runner({"scheduler": "kubernetes", "schedulers": schedulers}, home=home)

    async def launch(self, app, app_id, **cfg):
        async with self.runner(**cfg) as launcher:
            return await launcher.submit(app, app_id=app_id)

    async def unwatched_end(self, handle):
        """The status, which is asked for only after the cluster has ended every Job by itself."""
        selector = f"asyncjobx/app-id={handle.rpartition('/')[2]},asyncjobx/counter!=true"

        async def all_ended():
            jobs = await self.list("jobs", "batch/v1", labelSelector=selector)
            types = [{each["type"] for each in job["status"].get("conditions", [])} for job in jobs]
            return all(each & {"Complete", "Failed"} for each in types)

        await self.until(all_ended)
        async with self.runner() as reader:
            return await reader.status(handle)

    async def lines(self, runner, handle):
        async with runner.logs(handle) as lines:
            found = [line async for line in lines if isinstance(line, LogLine)]
        return sorted((line.role, line.replica, line.attempt, line.text) for line in found)

    async def ended(self, runner, handle):
        return await runner.wait(handle, DEADLINE)

    async def seen(self, runner, handle, holds):
        async with asyncio.timeout(DEADLINE), runner.watch([handle]) as events:
            async for event in events:
                if isinstance(event, StatusChange) and holds(event.status):
                    return event.status
        raise AssertionError(await runner.status(handle))

    async def printed(self, runner, handle, text, times=1):
        async with asyncio.timeout(DEADLINE), runner.logs(handle, follow=True) as lines:
            async for line in lines:
                times -= isinstance(line, LogLine) and line.text == text
                if not times:
                    return
        raise AssertionError(await runner.status(handle))

    async def exec(self, runner, handle, *command, stdin=b"input"):
        """The exit code, stdout and stderr of a command."""
        with TemporaryFile("w+") as given, TemporaryFile("w+") as out, TemporaryFile("w+") as err:
            os.pwrite(given.fileno(), stdin, 0)
            streams = {"stdin": given.fileno(), "stdout": out.fileno(), "stderr": err.fileno()}
            async with asyncio.timeout(DEADLINE):
                code = await runner.exec(handle, command, **streams)
            out.seek(0)
            err.seek(0)
            return code, out.read(), err.read()

    async def log(self, runner, handle, **query):
        """The lines' texts, and the notices' messages."""
        async with asyncio.timeout(DEADLINE), runner.logs(handle, **query) as lines:
            found = [line async for line in lines]
        texts = [line.text for line in found if isinstance(line, LogLine)]
        return texts, [notice.message for notice in found if isinstance(notice, Notice)]


@pytest.fixture
async def cluster(tmp_path, alone_if_marked):
    kubeconfig = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    user = kubeconfig["users"][0]["user"]
    tls = ssl.create_default_context(
        cafile=kubeconfig["clusters"][0]["cluster"]["certificate-authority"]
    )
    tls.load_cert_chain(user["client-certificate"], user["client-key"])
    connector = aiohttp.TCPConnector(ssl=tls, limit=0)
    async with aiohttp.ClientSession(connector=connector) as session:
        cluster = Cluster(session, kubeconfig, tmp_path)
        await cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": cluster.namespace}})
        account = cluster.path("serviceaccounts", "default")
        await cluster.until(lambda: cluster.call("GET", account, missing_ok=True))
        yield cluster
        # Deleting the namespace would keep the server busy for seconds.
        jobs = cluster.path("jobs", api="batch/v1")
        if any(job["status"].get("active") for job in await cluster.jobs()):
            await cluster.call("DELETE", jobs, propagationPolicy="Background")


@pytest.fixture
async def runner(cluster):
    async with cluster.runner() as runner:
        yield runner


class Proxy:
    """Passes requests on as the administrator, unless `intercept` answers them."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.requests = []
        self.intercept = None
        """Given each request; may return a reply, and may call `forward`."""
        self.frozen = False
        """Open streams stay open, and lose what they would deliver."""
        self.flowing = asyncio.Event()
        """While it is clear, open streams hold back what they would deliver."""
        self.flowing.set()
        self._streams = {}

    def count(self, plural):
        """Lists of a kind that the lab has from the start."""
        paths = self.cluster.path(plural), self.cluster.path(plural, api="batch/v1")
        lists = (r for r in self.requests if r.method == "GET" and "watch" not in r.query)
        return sum(request.path in paths for request in lists)

    async def watched(self, *plurals):
        async def all_open():
            paths = {path for path in self._streams.values() if "volcano" not in path}
            return set(plurals) <= {path.rpartition("/")[2] for path in paths}

        await self.cluster.until(all_open)

    def end_streams(self):
        """In good order, as a server does when their time is up."""
        while self._streams:
            self._streams.popitem()[0].close()

    async def handle(self, request):
        self.requests.append(request)
        if self.intercept and (reply := await self.intercept(request)) is not None:
            return reply
        return await self.forward(request)

    async def forward(self, request):
        headers = {"Content-Type": request.content_type} if request.body_exists else {}
        async with self.cluster.session.request(
            request.method,
            self.cluster.url + request.path,
            params=request.query,
            data=await request.read() or None,
            headers=headers,
        ) as upstream:
            if not {"watch", "follow"} & request.query.keys():
                return web.Response(status=upstream.status, body=await upstream.read())
            reply = web.StreamResponse(status=upstream.status)
            self._streams[upstream] = request.path
            try:
                with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                    await reply.prepare(request)
                    async for data in upstream.content.iter_any():
                        await self.flowing.wait()
                        if not self.frozen:
                            await reply.write(data)
            finally:
                self._streams.pop(upstream, None)
            return reply


@pytest.fixture
async def proxy(cluster):
    proxy = Proxy(cluster)
    server = web.ServerRunner(
        web.Server(proxy.handle, handler_cancellation=True), shutdown_timeout=0.1
    )
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    proxy.url = f"http://127.0.0.1:{server.addresses[0][1]}"
    proxy.kubeconfig = cluster.write_kubeconfig(server=proxy.url, user={})
    yield proxy
    await server.cleanup()
