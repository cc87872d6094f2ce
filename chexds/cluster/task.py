"""One rank of one member, as a launcher or SLURM starts it."""

from contextlib import ExitStack

from chexds.cluster.planning import is_timed
from chexds.data.shards import Shards
from chexds.data.staging import stage
from chexds.errors import ChexdsError
from chexds.reporting.tracking import Tracker
from chexds.runs.experiment import Experiment
from chexds.runs.own_shards import note_shards
from chexds.training.listener import Listener


def train_task(experiment: Experiment, name_or_index: str) -> None:
    config, repeats = experiment.config, experiment.repeats
    repeat, name = repeats.task(name_or_index)
    if config.budget and is_timed(config.members[name]) and not config.networks[name].minutes:
        raise ChexdsError("`chexds run` and `submit` divide a budget. For one member, set train.minutes.")

    from chexds.training.distributed import DistributedContext
    from chexds.training.recipe import train_member

    context = DistributedContext(config.job)
    folders = context.on_each_node(lambda: [stage(source, config.job.scratch) for source in experiment.shards])
    shards = experiment.join(list(map(Shards, folders)))
    if not config.job.scratch:
        context.on_main(shards.verify)
    with ExitStack() as held, Tracker(config.track) as tracker:
        context.on_main(lambda: held.enter_context(repeats.reserved([(repeat, name)])))
        data = context.on_main(lambda: repeats.open(repeat, shards, experiment.split, [name]))
        context.on_main(lambda: note_shards(repeats.path, experiment.shards))
        with context.process_group():
            listener = Listener(lambda: tracker.update(repeat.run))
            train_member(repeat.config.members[name], shards, data, repeat.run.member(name), context, listener)
