"""A taskset of verifiers, with none of its defaults changed."""

import itertools

import verifiers.v1 as vf

SCRIPT = '# /// script\n# dependencies = ["{}"]\n# ///\nprint(0.25)\n'


class SumData(vf.TaskData):
    answer: str


class SumTaskConfig(vf.TaskConfig):
    does: str = ""


class SumTask(vf.Task[SumData, vf.State, SumTaskConfig]):
    @vf.reward(weight=2.0)
    async def right(self, task, trace):
        return float(trace.last_reply == task.answer)

    @vf.reward
    async def extra(self, trace, runtime):
        does, _, what = self.config.does.partition(" ")
        if does == "script":
            return float((await runtime.run_uv_script(SCRIPT.format(what))).stdout)
        if trace.last_reply == "13":
            raise ValueError("unlucky")
        return len(trace.last_reply) / 100


class SumsConfig(vf.TasksetConfig):
    start: int = 1
    task: SumTaskConfig = SumTaskConfig()


class Sums(vf.Taskset[SumTask, SumsConfig]):
    INFINITE = True

    def load(self):
        for a in itertools.count(self.config.start):
            data = SumData(prompt=f"Add {a} and 2.", system_prompt="Be brief.", answer=str(a + 2))
            yield SumTask(data, self.config.task)


__all__ = ["Sums"]
