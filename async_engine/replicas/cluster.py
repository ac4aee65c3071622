"""Starts or joins Ray, and deploys the replicas. Every call here blocks."""

import logging
import secrets

import ray
import structlog
from ray import serve

from headrace.backends.host import usable_cores
from headrace.errors import LoadError
from headrace.options import EngineKeywords
from headrace.replicas import local_ray
from headrace.replicas.deployment import Replica, ServeChannel
from headrace.replicas.placement import Resources, options_for, resources_for

# A replica has two calls open, its feed and a batch of commands, however many streams it runs.
# So this limit, 5 by default, never limits a batch.
_MAX_CALLS = 16

log = structlog.get_logger()


class Cluster:
    """Use it from one thread that outlives it: a local Ray dies with the thread that started it."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._applications: list[str] = []

    def deploy(self, model: str, replicas: int, options: EngineKeywords) -> list[ServeChannel]:
        try:
            self._connect()
            return self._deploy(model, replicas, options)
        except LoadError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            where = f"the Ray at {self._address}" if self._address else "a local Ray"
            raise LoadError(f"cannot run replicas on {where}: {reason}") from error

    def close(self) -> None:
        if not self._address:
            return local_ray.stop()
        for name in self._applications:
            try:
                serve.delete(name, _blocking=False)
            except Exception as error:
                log.warning("cannot delete from Ray", application=name, reason=repr(error))
        ray.shutdown()

    def _connect(self) -> None:
        # Ray's own logs stay in its folder. What matters comes as an error, and is logged by us.
        logging.getLogger("ray.serve").disabled = True
        if self._address:
            ray.init(self._address, logging_level=logging.CRITICAL, log_to_driver=False)
        else:
            local_ray.start(logging_level=logging.CRITICAL, log_to_driver=False)
        serve.start(proxy_location="Disabled")

    def _deploy(self, model: str, replicas: int, options: EngineKeywords) -> list[ServeChannel]:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node.get("CPU", 0)) for node in nodes] if self._address else [usable_cores()]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        each = resources_for(replicas, options, cores, gpus, can_grow=bool(self._address))
        name = f"headrace-{secrets.token_hex(4)}"
        if self._address:
            log.info("waiting for Ray", name=name, cores_each=each.cores, gpus_each=each.gpus)
        # An application for each replica, since a handle cannot name one replica among several.
        self._applications = [f"{name}-{number}" for number in range(replicas)]
        targets = [
            serve.RunTarget(self._bind(model, options_for(n, each, options), each), app, None)
            for n, app in enumerate(self._applications)
        ]
        return [ServeChannel(handle) for handle in serve.run_many(targets)]

    def _bind(self, model: str, options: EngineKeywords, resources: Resources) -> serve.Application:
        environment = {
            "OMP_NUM_THREADS": str(resources.cores),
            # A second thread would only add a hand-over to every update.
            "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        }
        deployment = serve.deployment(
            Replica,
            ray_actor_options={
                "num_cpus": resources.cores if self._address else 0,
                "num_gpus": resources.gpus,
                "runtime_env": {"env_vars": environment},
            },
            max_ongoing_requests=_MAX_CALLS,
            health_check_period_s=1,
            # Streams have ended or failed before a replica is stopped.
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=2,
            logging_config={"enable_access_log": False},
        )
        return deployment.bind(model, options, not self._address)
