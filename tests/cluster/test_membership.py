import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.cluster.membership import expand_hosts, from_environment, local_cluster
from gpubench.errors import UsageError


def tf_config(cluster, kind="worker", index=0):
    config = {"cluster": cluster, "task": {"type": kind, "index": index}, "job": {"token": "hunter2"}}
    return {"TF_CONFIG": json.dumps(config)}


def slurm(rank=0, nodes="n[9-10]", per_node="2,1", tasks=3, **more):
    names = ("SLURM_PROCID", "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS")
    return dict(zip(names, map(str, (rank, nodes, per_node, tasks)), strict=True), SLURM_JOB_ID="7") | more


def torchrun(rank=0, tasks=4, local=2, chief="node-a", **more):
    values = {"RANK": rank, "WORLD_SIZE": tasks, "LOCAL_RANK": rank % local, "LOCAL_WORLD_SIZE": local}
    return {name: str(value) for name, value in (values | {"MASTER_ADDR": chief, "MASTER_PORT": 29500} | more).items()}


@given(st.integers(1, 8), st.integers(2, 8), st.integers(1, 65535))
def test_torchruns_ranks_agree_on_one_cluster_with_a_port_each(nodes, local, port):
    tasks = [from_environment(torchrun(rank, nodes * local, local, MASTER_PORT=port)) for rank in range(nodes * local)]
    assert [(task.index, task.local_index) for task in tasks] == [(rank, rank % local) for rank in range(len(tasks))]
    (addresses,) = {task.addresses for task in tasks}
    assert len({address.rpartition(":")[2] for address in addresses} - {"29400", "29500"}) == len(tasks)
    assert addresses[0].startswith("127.0.0.1:" if nodes == 1 else "node-a:")


def test_torchrun_outranks_the_slurm_step_that_started_it():
    assert from_environment(slurm() | torchrun(3)).index == 3
    assert from_environment(slurm() | torchrun(0, 1, 1)) is None
    assert from_environment(slurm() | {"WORLD_SIZE": "3", "MASTER_ADDR": "n9"}).source == "Slurm"


def test_a_rank_is_named_without_an_address_until_it_has_one():
    cluster = from_environment(torchrun(chief="[fd00::1]", GPUBENCH_PORT=7000))
    assert (cluster.name(0), cluster.name(3)) == ("worker 0 ([fd00::1]:7000)", "worker 3")


@pytest.mark.parametrize(
    ("name", "value"), [("RANK", "4"), ("WORLD_SIZE", "many"), ("LOCAL_RANK", "2"), ("MASTER_ADDR", "")]
)
def test_a_bad_torchrun_variable_is_named(name, value):
    with pytest.raises(UsageError, match=f"^{name} must .* torchrun"):
        from_environment(torchrun() | {name: value})


def test_the_chief_becomes_worker_0():
    jobs = {"worker": ["b:1", "B:2", "[::1]:3"], "chief": ["a:1"], "ps": []}
    chief, worker = from_environment(tf_config(jobs, "chief")), from_environment(tf_config(jobs, index="1"))
    assert (chief.index, chief.local_index, chief.local_count) == (0, 0, 1)
    assert (worker.index, worker.local_index, worker.local_count) == (2, 1, 2)
    assert chief.key == worker.key != from_environment(tf_config({"worker": ["a:1", "b:1"]})).key
    assert json.loads(worker.tf_config()) == {
        "cluster": {"worker": ["a:1", "b:1", "B:2", "[::1]:3"]},
        "task": {"type": "worker", "index": 2},
    }


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"TF_CONFIG": ""},
        {"TF_CONFIG": "{}"},
        tf_config({"worker": ["a:1"]}),
        {"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}, "task": {}}'},
        tf_config({"worker": ["a:1"]}) | slurm(),
        slurm(nodes="n1", per_node="1", tasks=1),
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
    ],
)
def test_a_task_on_its_own_is_no_cluster(env):
    assert from_environment(env) is None


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({"TF_CONFIG": "{'token': 'hunter2'}"}, "not JSON"),
        ({"TF_CONFIG": '["hunter2"]'}, "Expected `object`"),
        ({"TF_CONFIG": '{"task": {}}'}, 'needs a "cluster"'),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}), "no other job"),
        (tf_config({"worker": ["a:1", "b:1"]}, "evaluator"), '"type"'),
        (tf_config({"worker": ["a:1", "b:1"]}, index=2), '"index" of one of its tasks'),
        (tf_config({"worker": ["a:1", "b:1"]}, index=None), '"index" of one of its tasks'),
        (tf_config({"worker": ["a:1", "b:1"]}, index=True), "$.task.index"),
        (tf_config({"worker": ["a:1", "b:1"]}, index="hunter2"), "$.task.index"),
        (tf_config({"worker": ["a:1", "b:1"]}, index=-1), "$.task.index"),
        (tf_config({"worker": ["a:1", "b:1"]}, "hunter2"), '"type"'),
        (tf_config({"hunter2": "hunter2"}), "$.cluster"),
        (tf_config({"hunter2": ["a:1"]}), "no other job"),
        ({"TF_CONFIG": '{"worker": ["a:1", "b:1"]}'}, 'needs a "cluster"'),
        ({"TF_CONFIG": '{"cluster": "\udce9hunter2"}'}, "not JSON"),
        (tf_config({"worker": ["a:1", "me:hunter2@b:1"]}), "worker 1 as host:port"),
        (tf_config({"worker": ["a:1", "b:70000"]}), "worker 1 as host:port"),
        (tf_config({"worker": ["a:1", "A:1"]}), "twice"),
        (tf_config({"chief": ["a:1", "b:1"]}, "chief"), 'one "chief"'),
        (slurm(rank=3), "SLURM_PROCID"),
        (slurm(per_node="2(x2)"), "3 tasks on 2 hosts"),
        (slurm(nodes="n[1-hunter2]"), "SLURM_STEP_NODELIST"),
        (slurm(nodes="a[1-999999999999]b[5-3]"), "SLURM_STEP_NODELIST"),
        (slurm(nodes="n1,n[1-2]", per_node="1(x3)", tasks=3), "names a host twice"),
        (slurm(per_node="hunter"), "SLURM_STEP_TASKS_PER_NODE"),
        (slurm(nodes="n[1-999999999999]"), "65,536"),
        (slurm(nodes="a[1-9999]b[1-9999]"), "65,536"),
        (slurm(GPUBENCH_PORT="65535"), "GPUBENCH_PORT"),
    ],
)
def test_a_bad_cluster_is_explained_without_echoing_it(env, says):
    with pytest.raises(UsageError) as caught:
        from_environment(env)
    assert says in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_slurm_hosts_keep_their_order_and_each_task_gets_a_port():
    tasks = [from_environment(slurm(rank, GPUBENCH_PORT="4000")) for rank in range(3)]
    assert {task.addresses for task in tasks} == {("n9:4000", "n9:4001", "n10:4000")}
    assert [(t.index, t.local_index, t.local_count) for t in tasks] == [(0, 0, 2), (1, 1, 2), (2, 0, 1)]


def test_a_cyclic_rank_gets_an_address_on_its_own_host():
    task = from_environment(slurm(1, SLURM_NODEID="1", SLURM_LOCALID="0"))
    assert task.addresses[task.index].startswith("n10:")


def test_jobs_and_steps_get_different_ports():
    envs = [slurm(), slurm(SLURM_JOB_ID="8"), slurm(SLURM_STEP_ID="1")]
    assert len({from_environment(env).addresses[0] for env in envs}) == 3


def test_host_lists_may_have_suffixes_padding_and_several_brackets():
    assert expand_hosts("r[1-2]g[09-10]-ib,login,n[3,7]") == [
        *("r1g09-ib", "r1g10-ib", "r2g09-ib", "r2g10-ib"),
        *("login", "n3", "n7"),
    ]


@given(st.integers(0, 2000), st.integers(0, 30), st.integers(1, 5))
def test_a_range_expands_to_each_number(first, more, width):
    expected = [f"n{number:0{width}}" for number in range(first, first + more + 1)]
    assert expand_hosts(f"n[{first:0{width}}-{first + more:0{width}}]") == expected


@given(st.text("n[],-019x()", max_size=12))
def test_any_host_list_expands_or_is_refused(text):
    with suppress(UsageError):
        assert all(host and not set(host) & set("[],") for host in expand_hosts(text))


def test_a_local_cluster_has_distinct_loopback_ports():
    tasks = local_cluster(3)
    assert [(task.index, task.local_index, task.local_count) for task in tasks] == [(i, i, 3) for i in range(3)]
    assert len({address for address in tasks[0].addresses if address.startswith("127.0.0.1:")}) == 3
