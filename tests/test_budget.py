"""Schedules that are sized to a time. The clock is a made-up one, so no test depends on this machine's speed."""

import time
from functools import partial

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chexds, error_of, launch, printed, read_json, read_rows, stop_at_step

from chexds.cluster.budget import divide_budget
from chexds.cluster.machine import Gpu, Machine
from chexds.cluster.planning import Demands, Plan
from chexds.cluster.scheduler import length
from chexds.config import Member, seconds_of
from chexds.config_files import load_config
from chexds.runs.repeats import Repeats
from chexds.training import recipe
from chexds.training.costs import Work
from chexds.training.pacing import Speed, size_schedule
from chexds.training.trainer import Trainer


@pytest.fixture
def clock(monkeypatch):
    """A step takes `clock.step` seconds, though one second was measured, and nothing else takes any."""

    class Clock:
        now, step = 0.0, 1.0

        def monotonic(self):
            return self.now

        perf_counter, time = monotonic, staticmethod(time.time)

    clock, real = Clock(), Trainer._take_step

    def step(*arguments):
        clock.now += clock.step
        return real(*arguments)

    for module in ("pacing", "recipe", "loss_sync", "trainer"):
        monkeypatch.setattr(f"chexds.training.{module}.time", clock)
    monkeypatch.setattr("chexds.training.recipe.measure_speed", lambda *_: Speed(1.0, 0.0))
    monkeypatch.setattr(Trainer, "_take_step", step)
    return clock


TIMED = ["train.minutes=1.5", "train.batch_size=4", "train.keep_by=last"]  # An epoch has 21 steps.


@pytest.mark.parametrize("step", [0.95, 1.0, 1.6, 3.0])
def test_a_member_ends_its_whole_cycle_on_time_though_the_machine_slows(job, tmp_path, clock, step):
    clock.step = step
    chexds("train", *job(), *TIMED)
    history = read_rows(tmp_path / "run/members/resnet/history.csv")
    assert len(history) == 5 and 84 <= clock.now <= 92
    assert sum(int(row["steps"]) for row in history) == round(clock.now / step)
    assert float(history[-1]["lr"]) < 0.02 * 1e-3 < float(history[1]["lr"])


def test_a_resumed_member_keeps_its_schedule_and_has_only_the_time_that_is_left(job, tmp_path, clock, monkeypatch):
    stop_at_step(monkeypatch, 40, "train", *job(), *TIMED)
    clock.now += 1000
    monkeypatch.setattr("chexds.training.recipe.measure_speed", lambda *_: Speed(0.5, 0.0))
    chexds("train", *job(), *TIMED)
    assert len(read_rows(tmp_path / "run/members/resnet/history.csv")) == 5 and 1084 <= clock.now <= 1092


def test_with_time_to_spare_it_gives_the_weights_of_its_max_epochs(job, tmp_path):
    common = ["train.ema=0.9", "train.keep_by=last"]
    chexds("train", *job(out="timed"), "train.minutes=20", "train.max_epochs=3", *common)
    chexds("train", *job(out="plain"), "train.epochs=3", *common)
    timed, plain = (read_rows(tmp_path / run / "members/resnet/test.csv") for run in ("timed", "plain"))
    assert timed == plain


def test_probes_go_first_and_a_member_makes_up_for_a_late_start(job, tmp_path, clock, monkeypatch):
    config = load_config({"members": {"a": {"backbone": "a", "minutes": 9}, "b": {"backbone": "b", "mode": "probe"}}})
    works, counts = dict.fromkeys("ab", Work(300, 10**9, 10**7, 10**7, 10**7)), {"train": 900, "val": 90, "test": 90}
    plan = Plan(Repeats(tmp_path, config), [counts], works, Machine(1, 1e12), Demands())
    assert [placed.task.name for placed in plan.placed] == ["b", "a"]
    monkeypatch.setattr(recipe, "train_member", partial(recipe.train_member, delay=30))
    chexds("train", *job(), *TIMED)
    assert 56 <= clock.now <= 62


def test_stages_keep_their_proportions():
    member = Member(backbone="a", head_epochs=3, epochs=10, final_epochs=5, minutes=1, batch_size=10)

    def costs(sized):
        return [1.0] * (sized.head_epochs + sized.epochs + sized.final_epochs)

    counts = {"train": 100, "val": 0, "test": 0}
    assert size_schedule(member, 325, Speed(1, 0), costs, counts) == {
        "head_epochs": 6,
        "epochs": 20,
        "final_epochs": 10,
    }
    assert size_schedule(member, 5, Speed(1, 0), costs, counts) == {"head_epochs": 1, "epochs": 1, "final_epochs": 1}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.sampled_from([0, 1, 3, 8]), st.sampled_from([1, 3]))
def test_the_members_minutes_fill_the_budget_and_never_exceed_it(tmp_path_factory, sizes, gpus, folds):
    members = {f"m{number}": {"backbone": "a"} for number in range(len(sizes))}
    config = load_config({"members": members, "folds": folds, "budget": "1h"})
    works = {name: Work(300, size * 10**9, 10**7, 10**7, 10**7) for name, size in zip(members, sizes, strict=True)}
    folder, machine = tmp_path_factory.getbasetemp() / "none", Machine(16, 1e12, (Gpu("0", "", 8e10),) * gpus)
    plan = Plan(Repeats(folder, config), [{"train": 9000, "val": 900, "test": 900}] * folds, works, machine, Demands())
    timed = plan.of(Repeats(folder, divide_budget(config, plan, 3000)))
    assert 2990 < length(timed.placed) <= 3000
    assert {(j.task.name, j.width) for j in timed.placed} == {(j.task.name, j.width) for j in plan.placed}


def test_times_are_read_as_people_write_them(config, shards, tmp_path):
    assert list(map(seconds_of, ["45m", "1.5h", "1h30m", "90s", "2d"])) == [2700, 5400, 5400, 90, 172800]
    for bad in ("45", "soon", "-5m", "1:30"):
        assert "a time such as 45m" in error_of("run", config, "--shards", shards, "--out", tmp_path, f"--budget={bad}")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_keeps_its_plan_and_too_little_time_is_an_error(config, shards, tmp_path):
    command = ["run", config, "--shards", shards, "--out", (run := tmp_path / "run"), "train.max_epochs=3"]
    assert "is not enough for" in error_of(*command, "--budget=2s")
    assert "Members size their schedules" in printed(*command, "--budget=20m")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert stored["budget"] == "20m" and all(0 < member["minutes"] < 20 for member in stored["members"].values())
    assert read_json(run / "members/vit/member.json")["schedule"]["epochs"] == 3
    for again in (["--budget=1200s"], []):
        assert "Kept the finished members" in printed(*command, *again)
        assert yaml.safe_load((run / "config.yaml").read_text()) == stored
    assert "began with a budget of 20m" in error_of(*command, "--budget=1h")


@pytest.mark.slow
def test_ranks_agree_on_a_probe_and_on_a_schedule(job, tmp_path):
    settings = ["train.minutes=20", "train.max_epochs=3", "train.mode=probe_finetune"]
    launch(2, "chexds/train.py", *job(), *settings)
    record = read_json(tmp_path / "run/members/resnet/member.json")
    assert (record["state"], record["schedule"]["epochs"], record["probe"]["features"]) == ("finished", 3, 96)
