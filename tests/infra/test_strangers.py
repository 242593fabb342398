"""What strangers can cost, by the template's throttles. docs/security.md states the results."""

import math
from pathlib import Path

SECURITY = Path(__file__).parents[2] / "docs/security.md"
FUNCTIONS = {"POST /webhook": "webhook", "POST /join": "join", "$connect": "hosts"}
REFUSAL_SECONDS = 0.1
LARGEST_BODY_UNITS = 20
"""An HTTP API takes 10 MB, and bills each 512 KB as a request."""


def public_routes(assembly):
    """Each with its requests a second, and its function's GiB."""
    [http] = [name for name, api in assembly.resources("ApiGatewayV2::Api").items() if "HTTP" in str(api)]
    for stage in assembly.properties("ApiGatewayV2::Stage"):
        for route in assembly.properties("ApiGatewayV2::Route"):
            key = route["RouteKey"]
            if route["ApiId"] == stage["ApiId"] and route.get("AuthorizationType") != "AWS_IAM" and key != "$default":
                memory = assembly.function(FUNCTIONS[key])["MemorySize"] / 1024
                yield stage["ApiId"]["Ref"] == http, stage["RouteSettings"][key]["ThrottlingRateLimit"], memory


def dollars_a_day(assembly, units):
    def per_million(over_http, memory):
        function, table_read, log = 0.20 + 13.3334 * memory * REFUSAL_SECONDS, 0.125, 0.50
        return (units if over_http else 1) + function + table_read + log

    a_second = sum(rate * per_million(over_http, memory) for over_http, rate, memory in public_routes(assembly))
    return math.ceil(a_second * 86_400 / 1e6)


def test_a_flood_of_every_public_route_costs_what_the_docs_say_and_leaves_most_of_ten_functions(assembly):
    rate = sum(rate for _, rate, _ in public_routes(assembly))
    stated = " ".join(SECURITY.read_text().split())

    assert rate * REFUSAL_SECONDS <= 3
    assert f"{rate} requests a second" in stated
    assert f"${dollars_a_day(assembly, 1)} a day" in stated
    assert f"${dollars_a_day(assembly, LARGEST_BODY_UNITS)} a day" in stated


def test_the_template_resolves_no_secret_into_a_resource(assembly):
    text = assembly.template_path.read_text()

    assert "resolve:secretsmanager" not in text and "resolve:ssm-secure" not in text
