"""Infers what it can about a public AMI from its name or its path in Parameter Store."""

import re

UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/{}/hvm/ebs-gp3/ami-id"
DEEP_LEARNING = "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
"""This is AWS's Ubuntu 24.04 with NVIDIA's driver, CUDA, Docker and NVIDIA's Container Toolkit."""
DEEP_LEARNING_GIB = 100
"""This is more than that AMI's snapshot takes. EC2 refuses a root volume that is smaller than its snapshot."""
REMEDY = "use Ubuntu 24.04, Debian 12 or 13, or Amazon Linux 2023, or remove `ami`"

_TOO_OLD = "has no Python that the agent can use"
_UNUSABLE = {
    r"amzn2?-ami|amazon-linux-2(?!\d)|amazon linux 2(?!\d)": f"is Amazon Linux 2 or older, which {_TOO_OLD}",
    r"ubuntu\D*(1[468]|20)\.?04|ubuntu.*(xenial|bionic|focal)": f"is Ubuntu 20.04 or older, which {_TOO_OLD}",
    r"debian(/release/|-)(10|11|buster|bullseye)\b": f"is Debian 11 or older, which {_TOO_OLD}",
    r"bottlerocket": "is Bottlerocket, which runs no boot script",
    r"windows|macos": "is not Linux",
}
_ARCHITECTURES = {"x86_64": r"x86_64|amd64", "arm64": r"arm64|aarch64"}


def default_ami(architecture: str, *, gpu: bool) -> str:
    return DEEP_LEARNING.format(architecture) if gpu else UBUNTU.format(architecture.replace("x86_64", "amd64"))


def is_public(ami: str) -> bool:
    """Only AWS and its partners publish under this path, so only these names can be relied on."""
    return ami.startswith("/aws/service/")


def why_unusable(name: str, architecture: str) -> str | None:
    """Returns the cause and the remedy if hosts of that architecture cannot boot from the named public AMI."""
    for pattern, cause in _UNUSABLE.items():
        if re.search(pattern, name, re.IGNORECASE):
            return f"{cause}; {REMEDY}"
    for other, pattern in _ARCHITECTURES.items():
        if other != architecture and re.search(pattern, name):
            return f"is for {other}, and the instance families are {architecture}; use the AMI's {architecture} build"
    return None


def usual_root_device(ami: str) -> str:
    """Amazon Linux and Debian name their root device differently from Ubuntu and most others."""
    return "/dev/xvda" if is_public(ami) and re.search("amazon-linux|/debian/", ami) else "/dev/sda1"
