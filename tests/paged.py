"""A decoding step's attention on a paged cache, with its answer by torch's attention on each row alone."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st


def cases(sizes, longest=21):
    return st.fixed_dictionaries(
        {
            "prompts": st.lists(st.integers(1, longest), min_size=3, max_size=3),
            "rows": st.lists(st.tuples(st.integers(0, 2), st.integers(0, longest)), min_size=1, max_size=5),
            "heads": st.integers(1, 3),
            "group": st.integers(1, 8),
            "size": sizes,
            "window": st.none() | st.integers(1, 2 * longest),
            "run": st.sampled_from([1, 5, 1000]),
        }
    )


class Problem:
    """`rows` are a prompt's index and the tokens drawn so far. Pages lie in shuffled runs, and free ones hold NaN."""

    def __init__(self, prompts, rows, heads=2, group=2, size=32, window=None, run=7, dtype=torch.float32, width=0):
        torch.manual_seed(len(rows))
        lengths = [*prompts, *(drawn + 1 for _, drawn in rows)]
        runs = torch.arange(1, sum(lengths) + 4).split(run)
        pages = torch.cat([runs[index] for index in torch.randperm(len(runs))])[:-3].split(lengths)
        self.lines = [
            torch.cat([pages[prompt], own]) for (prompt, _), own in zip(rows, pages[len(prompts) :], strict=True)
        ]
        self.table = torch.zeros(len(rows) + 1, max(width, *map(len, self.lines)), dtype=torch.int32)
        self.rows = torch.tensor(
            [
                [len(rows) - index, len(line) - 1, -1, prompt, prompts[prompt]]
                for index, (line, (prompt, _)) in enumerate(zip(self.lines, rows, strict=True))
            ]
        )
        self.pools = torch.full((2, heads, sum(lengths) + 4, size), torch.nan, dtype=dtype)
        for number, line in zip(self.rows[:, 0], self.lines, strict=True):
            self.table[number, : len(line)] = line
            self.pools[:, :, line[:-1]] = torch.randn(2, heads, len(line) - 1, size).to(dtype)
        query = torch.randn(size, 1, heads * group, len(rows)).permute(3, 2, 1, 0).to(dtype)
        self.new, self.window = (query, *torch.randn(2, len(rows), heads, 1, size).to(dtype)), window
        self.expected_pools = self.pools.clone()
        for row, line in enumerate(self.lines):
            self.expected_pools[:, :, line[-1]] = torch.stack([new[row, :, 0] for new in self.new[1:]])

    def expected(self, scale, softcap=None):
        """[R, 1, heads, D]"""
        outputs = []
        for query, line in zip(self.new[0].double(), self.lines, strict=True):
            key, value = self.expected_pools[:, :, line[-(self.window or 0) :]].double()
            key, value = (x.repeat_interleave(len(query) // len(x), dim=0) for x in (key, value))
            scores = query @ key.mT * scale
            bias = softcap * torch.tanh(scores / softcap) - scores if softcap else None
            outputs.append(F.scaled_dot_product_attention(query, key, value, bias, scale=scale).transpose(0, 1))
        return torch.stack(outputs)
