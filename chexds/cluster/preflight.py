"""Faults that must not wait until other members have trained, or until a job has left the queue."""

from collections.abc import Sequence

from chexds.experiment.run_folder import RunFolder
from chexds.experiment.settings import Config, Member
from chexds.models.classifier import Classifier
from chexds.training.ranks import require_deepspeed


def check_members(config: Config, names: Sequence[str], run: RunFolder) -> None:
    """Build and try each network, which also brings its pretrained weights into the cache."""
    if config.job.zero:
        require_deepspeed()
    for name in names:
        if isinstance(member := config.members[name], Member):
            Classifier(member, 1, pretrained=not run.member(name).checkpoints())
