"""What the functions' AWS clients talk to, and the environment and events that Lambda gives them."""

import hashlib
import json
from collections import Counter
from types import SimpleNamespace
from urllib.parse import unquote

from runyard_local.standins.serving import Request, Response
from tests.benchmarks.rig.bucket import Bucket
from tests.benchmarks.rig.table import ConditionFailed, Table

STACK_ID = "arn:aws:cloudformation:us-east-1:000000000000:stack/runyard/id"
WEBHOOK_SECRET = "a-webhook-secret"
_CREDENTIALS = (
    "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>key</AccessKeyId>"
    f"<SecretAccessKey>secret</SecretAccessKey><SessionToken>{'t' * 900}</SessionToken>"
    "<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
).encode()
_JSON = {"Content-Type": "application/x-amz-json-1.0"}


def environment(task_root, endpoint):
    settings = {
        "TABLE": "table",
        "WAKE_QUEUE": f"{endpoint}/queue.fifo",
        "LISTEN_FUNCTION": "listen",
        "BUCKET": "bucket",
        "TOPIC": "arn:aws:sns:us-east-1:000000000000:topic",
        "STACK_ID": STACK_ID,
        "MACHINE_ROLE": "arn:aws:iam::000000000000:role/machines",
        "HOST_ROLE": "arn:aws:iam::000000000000:role/hosts",
    }
    return {f"RUNYARD_{name}": value for name, value in settings.items()} | {
        "LAMBDA_TASK_ROOT": str(task_root),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "STANDIN",
        "AWS_SESSION_TOKEN": "stand-in",
        "AWS_SECRET_ACCESS_KEY": "stand-in",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "POWERTOOLS_SERVICE_NAME": "reconcile",
        "POWERTOOLS_METRICS_NAMESPACE": "Runyard",
    }


def lambda_context(function, request_id, remaining):
    return SimpleNamespace(
        function_name=f"runyard-{function}",
        memory_limit_in_mb=256,
        invoked_function_arn=f"arn:aws:lambda:us-east-1:000000000000:function:runyard-{function}",
        aws_request_id=request_id,
        get_remaining_time_in_millis=lambda: int(remaining() * 1000),
    )


class Services:
    """Subclasses say what becomes of the messages that functions send."""

    def __init__(self, autoscaling, token):
        self.counts = Counter()
        self.table = Table(self.count)
        self.bucket = Bucket()
        self._autoscaling = autoscaling
        self._token = token

    def count(self, what, amount=1):
        self.counts[what] += amount

    def enqueue(self, body):
        pass

    def invoke(self, payload):
        pass

    def post(self, connection, text):
        return True

    def answer(self, request: Request) -> tuple[str, Response]:
        """Returns the name of the service and its reply."""
        service, _, action = request.headers.get("x-amz-target", "").partition(".")
        if service.startswith("DynamoDB"):
            try:
                return "store", _ok(getattr(self.table, action)(**json.loads(request.body)))
            except ConditionFailed:
                return "store", _error(400, "ConditionalCheckFailedException")
        if service == "AmazonSQS":
            self.count("queue_requests")
            self.enqueue(body := json.loads(request.body)["MessageBody"])
            return "queue", _ok({"MD5OfMessageBody": hashlib.md5(body.encode()).hexdigest()})
        if service == "AmazonSSM":
            self.count("decryptions")
            secret = WEBHOOK_SECRET if b"webhook" in request.body else json.dumps({"token": self._token})
            return "queue", _ok({"Parameter": {"Value": secret}})
        if action == "DescribeAlarms":
            return "queue", _ok({"MetricAlarms": []})
        if request.path.endswith("/DescribeAlarms"):
            return "queue", Response(200, b"\xa1lMetricAlarms\x80", {"smithy-protocol": "rpc-v2-cbor"})
        if request.path.endswith("/invocations"):
            self.invoke(json.loads(request.body))
            return "queue", Response(202)
        if "/@connections/" in (path := unquote(request.path)):
            self.count("socket_messages")
            delivered = self.post(path.rpartition("/")[2], request.body.decode())
            return "gateway", _ok({}) if delivered else _error(410, "GoneException")
        if request.path.startswith("/bucket"):
            if request.method == "POST":
                return "queue", self.bucket.delete(request.body)
            self.count("bucket_lists")
            return "queue", self.bucket.list(request.query)
        if b"Action=AssumeRole" in request.body:
            self.count("role_sessions")
            return "queue", Response(200, _CREDENTIALS)
        self.count("autoscaling_calls")
        return "autoscaling", self._autoscaling.handle(request)


def _ok(value):
    return Response(200, json.dumps(value).encode(), _JSON)


def _error(status, kind):
    return Response(status, json.dumps({"__type": kind}).encode(), _JSON | {"x-amzn-errortype": kind})
