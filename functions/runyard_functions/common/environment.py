"""The logger, AWS clients and secrets that every function has.

This is all that the webhook uses, so it imports neither pydantic nor httpx, which would slow its cold start.
"""

import os
import threading
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import boto3
from aws_lambda_powertools import Logger
from aws_lambda_powertools.logging.utils import copy_config_to_registered_loggers
from aws_lambda_powertools.utilities import parameters
from botocore.config import Config

from runyard_functions.common.listings import parse_objects

PARALLEL_CALLS = 32
SECRET_MAX_AGE = 60
"""A secret is cached for this many seconds, so a rotated one takes this long to count."""

logger = Logger()
copy_config_to_registered_loggers(logger, include={"runyard"})
_making_client = threading.Lock()
"""Threads may share a boto3 client, but not the session that makes it."""


class Environment:
    """Makes each AWS client when it is first asked for, and keeps it for later invocations."""

    def __init__(self, variables: Mapping[str, str] = os.environ) -> None:
        self.variables = variables
        self.client = cache(_make_client)
        self._secrets_manager = cache(self._make_secrets_manager)

    @cached_property
    def config_json(self) -> bytes:
        """The configuration, which is deployed as a file beside the handlers."""
        return (Path(self.variables["LAMBDA_TASK_ROOT"]) / "config.json").read_bytes()

    def deferred_client(self, service: str) -> Any:
        """Returns a client that is made only when it is used, for a service that most invocations do not call."""
        return _Deferred(lambda: self.client(service))

    def read_secret(self, reference: str) -> str | None:
        """Returns the value of a Parameter Store path or Secrets Manager ARN, or None if there is none."""
        try:
            if reference.startswith("arn:"):
                return str(self._secrets_manager(reference.split(":")[3]).get(reference, max_age=SECRET_MAX_AGE))
            return str(self._parameter_store.get(reference, max_age=SECRET_MAX_AGE, decrypt=True))
        except parameters.GetParameterError as error:
            if "NotFound" in str(error):
                return None
            raise

    def wake_listener(self, payload: bytes = b"{}") -> None:
        """Invokes `listen` without waiting for it."""
        function = self.variables["RUNYARD_LISTEN_FUNCTION"]
        self.client("lambda").invoke(FunctionName=function, InvocationType="Event", Payload=payload)

    @cached_property
    def _parameter_store(self) -> parameters.SSMProvider:
        return parameters.SSMProvider(boto3_client=self.client("ssm"))

    def _make_secrets_manager(self, region: str) -> parameters.SecretsProvider:
        return parameters.SecretsProvider(boto3_client=self.client("secretsmanager", region=region))


def _make_client(service: str, read_timeout: float = 5, region: str | None = None) -> Any:
    config = Config(
        connect_timeout=2,
        read_timeout=read_timeout,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=PARALLEL_CALLS,
        parameter_validation=False,
        signature_version="s3v4" if service == "s3" else None,
        # Otherwise URLs are signed for S3's global name, which redirects for a new bucket and lacks newer regions.
        s3={"addressing_style": "virtual", "us_east_1_regional_endpoint": "regional"},
    )
    with _making_client:
        client = boto3.client(service, region, config=config)  # type: ignore[call-overload]
    client.meta.events.register("before-parse.s3.ListObjectsV2", parse_objects)
    return client


class _Deferred:
    def __init__(self, client: Callable[[], Any]) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client(), name)
