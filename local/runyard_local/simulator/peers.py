"""The policies that need no planner. Neither has a limit on runners, or on a job's time."""

import math
from random import Random

from runyard.config import Config
from runyard.protocol.messages import SPOT_NOTICE
from runyard_local.simulator.assumptions import Assumptions
from runyard_local.simulator.results import Result, Span, Work


def instance_per_job(jobs: list[Work], config: Config, assumed: Assumptions) -> Result:
    result, random = Result(instances=len(jobs)), Random(0)
    wait = assumed.instance_boot + assumed.pickup
    for job in jobs:
        use = config.sets_by_key[job.scale_set].providers[0]
        vcpus, spot = use.runner.vcpus, config.providers_by_name[use.name].spot
        life, notice = wait + job.duration, assumed.until_notice("spot" if spot else "on-demand", random)
        if notice is not None and max(wait, notice + SPOT_NOTICE) < life:
            life = max(wait, notice + SPOT_NOTICE)
            result.lost += 1
        result.cost += assumed.bill(vcpus, "spot" if spot else "on-demand", life, guests=False)
        result.waits.append(wait)
        result.queued.append(Span(job.at, job.at + wait, vcpus))
        result.used.append(Span(job.at + wait, job.at + life, vcpus))
        result.paid.append(Span(job.at, job.at + assumed.billed(life), vcpus))
    return result


def github_hosted(jobs: list[Work], config: Config, assumed: Assumptions) -> Result:
    result = Result()
    for job in jobs:
        vcpus = config.sets_by_key[job.scale_set].providers[0].runner.vcpus
        minutes = max(1, math.ceil(job.duration / 60))
        result.cost += minutes * assumed.hosted_price * max(1, vcpus / 2)
        result.waits.append(0)
        result.used.append(Span(job.at, job.at + job.duration, vcpus))
        result.paid.append(Span(job.at, job.at + minutes * 60, vcpus))
    return result
