"""Seeded random functions with Python's control flow, for one example of shape [length, WIDTH].

Each takes the example `x` and a weight `w` of shape [WIDTH, WIDTH], holds for every length, 0
included, and returns a vector, a scalar, and a tensor of rows whose count depends on the data.
Use float64, so that rounding does not change a path.
"""

import linecache
import random

import torch

WIDTH = 3

_START = """\
def program(x, w):
    h, g, s = x.sum(0).tanh(), w[0], x.sum().sin()
    k, flag, kept = 0, False, [w[1]]
"""
_RETURN = "return h + g, s + k, torch.stack(kept)"


class _Writer:
    def __init__(self, seed, size):
        self.random = random.Random(seed)
        self.left = size  # branches and loops
        self.names = 0
        self.rows = []  # expressions for a row of x, which the enclosing statements make valid
        self.indices = []
        self.loops = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def number(self):
        return f"{self.random.uniform(-0.6, 0.6):.3f}"

    def vector(self):
        return self.pick("h", "g", *self.rows, *self.rows)

    def test(self, depth=0):
        kind = self.random.randrange(10 if depth < 2 else 7)
        if kind < 3:
            return f"{self.vector()}[{self.random.randrange(WIDTH)}] > {self.number()}"
        if kind == 3:
            return self.pick(f"s < {self.number()}", f"-0.71 < s < {self.number()}")
        if kind == 4:
            return f"len(x) {self.pick('>', '<', '==')} {self.random.randrange(1, 5)}"
        if kind == 5:
            return self.pick("flag", "k > 1", "k % 2 == 0", "len(kept) > 2")
        if kind == 6:
            return f"{self.pick('k', *self.indices)} {self.pick('<', '!=')} {self.pick(1, 2)}"
        if kind == 7:
            return f"not ({self.test(depth + 1)})"
        return f"({self.test(depth + 1)} {self.pick('and', 'or')} {self.test(depth + 1)})"

    def simple(self):
        a, b, target = self.vector(), self.vector(), self.pick("h", "g")
        return self.pick(
            f"{target} = torch.tanh({a} @ w + {b})",
            f"{target} = torch.sin({a} * {self.number()} + {b} + s)",
            f"{target} = torch.cos({a} + {self.pick('k', *self.indices)})",
            f"{target} = {a} if {self.test(2)} else {b} * 0.5",
            f"h, g = g, torch.sin(h + {a})",
            f"s = torch.sin(s + {a} @ {b})",
            f"k {self.pick('+=', '+=', '-=')} 1",
            f"flag = {self.pick('True', 'not flag', 'k > 0')}",
            f"kept.append({a} * s)",
            f"{target} = torch.tanh({a} + kept[-1])",
        )

    def block(self, *, may_jump=False):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement()
        if may_jump and self.random.random() < 0.4:
            lines.append(self.pick(_RETURN, *["break", "continue"] * 2 * bool(self.loops)))
        return [f"    {line}" for line in lines]

    def statement(self):
        if self.left <= 0 or self.random.random() < 0.5:
            return [self.simple()]
        return self.compound()

    def compound(self):
        self.left -= 1
        return self.loop() if self.loops < 2 and self.random.random() < 0.45 else self.branch()

    def branch(self):
        if self.random.random() < 0.2:
            least = self.random.randrange(3)
            self.rows.append(self.pick(f"x[{least}]", "x[-1]", "x.amax(0)", "x.mean(0)"))
            lines = [f"if len(x) > {least}:", *self.block(may_jump=True)]
            self.rows.pop()
            return lines
        lines = [f"if {self.test()}:", *self.block(may_jump=True)]
        if self.random.random() < 0.2:
            lines += [f"elif {self.test()}:", *self.block(may_jump=True)]
        if self.random.random() < 0.5:
            lines += ["else:", *self.block(may_jump=True)]
        return lines

    def loop(self):
        t, row = self.name("t"), self.name("row")
        head, rows, indices = self.pick(
            ([f"for {t} in range(len(x)):"], [f"x[{t}]"], [t]),
            ([f"for {t} in reversed(range(1, len(x), 2)):"], [f"x[{t}]", f"x[{t} - 1]"], [t]),
            ([f"for {row} in x:"], [row], []),
            ([f"for {t}, {row} in enumerate(x[1:]):"], [row, f"x[{t}]"], [t]),
            ([f"for {t} in range(2):"], [f"w[{t}]"], [t]),
            ([f"{t} = 0", f"while {t} < 4 and {self.test(1)}:", f"    {t} += 1"], [], [t]),
            ([f"{row} = s.abs() * 3", f"while {row} > 1:", f"    {row} = {row} / 2"], [], []),
        )
        outer = self.rows, self.indices
        self.rows, self.indices = self.rows + rows, self.indices + indices
        self.loops += 1
        lines = [*head, *self.block()]
        self.loops -= 1
        self.rows, self.indices = outer
        if self.random.random() < 0.15:
            lines += ["else:", *self.block(may_jump=True)]
        return lines


def source_of(seed, size=4):
    """The text of a function with about `size` branches and loops."""
    writer, lines = _Writer(seed, size), []
    while writer.left > 0:
        lines += writer.compound()
    return _START + "".join(f"    {line}\n" for line in (*lines, _RETURN))


def random_program(seed, size=4):
    """The function itself, whose source can be found as a notebook's can."""
    text, name = source_of(seed, size), f"<program {seed} of size {size}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    entries = {"torch": torch, "__name__": "random_program"}
    exec(compile(text, name, "exec"), entries)
    return entries["program"]
