"""The real launcher."""

import signal
import subprocess
import sys
import time

import yaml

from tests import processes
from tests.tiny import ROOT, assert_same_weights, read_lines


def test_two_nodes_exit_when_a_rank_is_killed_and_nproc_continues_the_run(keys, tmp_path):
    (tmp_path / "flag").touch()
    options = {"signals_itself": {"flag": str(tmp_path / "flag"), "number": int(signal.SIGKILL), "rank": "1"}}
    config = keys(
        reward_funcs=[f"{ROOT}/tests/toy_rewards.py:signals_itself"], reward_options=options, max_steps=4, save_steps=1
    )
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    agent = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={processes.free_port()}".split()
    script = [ROOT / "train_grpo.py", "--config", tmp_path / "c.yaml"]
    nodes = [subprocess.Popen([sys.executable, *agent, f"--node-rank={node}", *script]) for node in (0, 1)]
    try:
        assert [node.wait(timeout=300) for node in nodes] == [1, 1]
    finally:
        for node in nodes:
            node.terminate()
    assert time.time() - (tmp_path / "run/checkpoint-2").stat().st_mtime < 60  # the kill came after that checkpoint

    (tmp_path / "flag").unlink()
    command = [sys.executable, "-m", "grpokit", "train", "--nproc", "2", "--config", tmp_path / "c.yaml"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("from step 2")) == (0, 1), done.stderr
    assert [row["step"] for row in read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
    processes.finished(processes.train, config | {"output_dir": tmp_path / "unbroken"}, log=tmp_path / "log", ranks=2)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
