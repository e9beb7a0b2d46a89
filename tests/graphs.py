"""Random programs, as source text that can be pasted into a shell.

Inputs are small whole numbers among NaN, infinities and extreme integers. Sums and products of
them are exact in any order, so ties abound and every index has one right answer.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from tests.casekit import StableTopk

FLOATS = ("float32",) * 6 + ("float16", "bfloat16", "float64")
DTYPES = (*FLOATS, "int64", "int64", "int32", "int16", "int8", "uint8", "bool")
LENGTHS = (2, 3, 4, 6, 1, 5, 8, 12, 16, 17, 33, 64, 130, 600, 2100)
LAYOUTS = ("contiguous", "contiguous", "permuted", "stepped", "expanded")
MOST_ELEMENTS = 20_000
LARGEST_EXACT = 24  # the largest term that no sum or product here can round


def extent(shape):
    """The elements that a shape would have if none of its dimensions were empty."""
    return math.prod(max(n, 1) for n in shape)


def data(shape, dtype, layout, extreme, seed):
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, dtype)
    order = torch.randperm(len(shape), generator=generator).tolist()
    full = [2 * n + 1 if layout == "stepped" else n for n in shape]
    x = torch.randint(-4, 5, full, generator=generator)
    x = x > 0 if dtype == torch.bool else (x.abs() if dtype == torch.uint8 else x).to(dtype)
    if extreme and dtype != torch.bool:
        if dtype.is_floating_point:
            rare = [math.nan, math.inf, -math.inf, -math.inf, -0.0]
        else:
            rare = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max - 1]
        for number in rare:
            x[torch.rand(full, generator=generator) < extreme] = number
    if layout == "permuted":
        return x.permute(order).contiguous().permute([order.index(d) for d in range(x.ndim)])
    if layout == "expanded" and x.numel() > 1:
        return x.narrow(order[0], 0, 1).expand(shape)
    return x[(slice(1, None, 2),) * x.ndim] if layout == "stepped" else x


def gradients(outputs, inputs):
    seeds = [(torch.arange(y.numel()) % 3).view(y.shape).to(y.dtype) for y in outputs]
    return [
        g for g in torch.autograd.grad(outputs, inputs, seeds, allow_unused=True) if g is not None
    ]


NAMESPACE = {"torch": torch, "F": F, "inf": math.inf, "gradients": gradients}


@dataclass
class Program:
    inputs: dict = field(default_factory=dict)  # name: the arguments of `data`
    lines: list = field(default_factory=list)

    @property
    def source(self):
        return "\n    ".join([f"def fn({', '.join(self.inputs)}):", *self.lines])

    @property
    def fn(self):
        exec(self.source, scope := dict(NAMESPACE))
        return scope["fn"]

    def tensors(self, resize=lambda n: n):
        return [data([*map(resize, shape)], *rest) for shape, *rest in self.inputs.values()]

    def __repr__(self):
        calls = ", ".join(f"data{spec}" for spec in self.inputs.values())
        return f"{self.source}\ninputs = [{calls}]"


class Writer:
    """Runs each line as it is written, and drops those that eager rejects."""

    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.program = Program()
        self.values = {}
        self.rounded = set()  # values whose last bits are open, on which nothing may be decided
        self.unused = []
        self.dtype = self.pick(DTYPES)
        self.lengths = [self.pick(LENGTHS) for _ in range(3)] + [0] * self.chance(0.06)

    def chance(self, share):
        return self.random.randrange(100) >= 100 * (1 - share)

    def write(self):
        shape = [self.pick(self.lengths) for _ in range(self.pick((2, 3, 2, 3, 1, 4, 0)))]
        while extent(shape) > MOST_ELEMENTS:
            shape[shape.index(max(shape))] = self.pick(LENGTHS[:7])
        self.unused.append(self.input(shape, self.dtype))
        for _ in range(self.pick((4, 6, 8, 11, 2))):
            x = self.pick(list(self.values)) if self.chance(0.25) else self.pick(self.unused[-2:])
            self.attempt(x, self.pick(CONTINUOUS if x in self.rounded else STEPS))
        results = [*self.unused, *[self.pick(list(self.values))] * self.chance(0.2)]
        self.program.lines.append(f"return [{', '.join(results)}]")
        if self.dtype in ("float32", "float64") and self.chance(0.2):
            self.differentiate(results)
        return self.program

    def differentiate(self, results):
        """Not through rounded values, whose gradients cancel."""
        x, outputs = "x0", [y for y in results if self.values[y].is_floating_point()]
        if self.rounded or any("_(" in line for line in self.program.lines):
            return
        lines = [f"{x} = {x}.detach().requires_grad_()", *self.program.lines[:-1]]
        lines.append(
            f"return gradients([y for y in [{', '.join(outputs)}] if y.requires_grad], {x})"
        )
        attempt = Program(self.program.inputs, lines)
        try:
            found = attempt.fn(*attempt.tensors())
        except (RuntimeError, ValueError):
            return
        if found and all(
            self.values[y].dtype.itemsize > 2 for y in self.values if self.is_float(y)
        ):
            self.program = attempt

    def is_float(self, x):
        return self.values[x].is_floating_point()

    def input(self, shape, dtype):
        name, extreme = f"x{len(self.program.inputs)}", self.pick((0, 0, 0.01, 0.15))
        spec = (tuple(shape), dtype, self.pick(LAYOUTS), extreme, self.random.randrange(100))
        self.program.inputs[name] = spec
        self.values[name] = data(*spec)
        return name

    def attempt(self, x, step):
        inputs, values, self.is_rounded = dict(self.program.inputs), dict(self.values), False
        try:
            text = step(self, x, self.values[x])
            with StableTopk():
                results = eval(text, NAMESPACE | self.values) if text else None
        except (RuntimeError, IndexError, ValueError, TypeError):
            results = None
        results = [results] if isinstance(results, torch.Tensor) else list(results or ())
        if not results or any(extent(y.shape) > 4 * MOST_ELEMENTS for y in results):
            self.program.inputs, self.values = inputs, values
            return
        names = [f"t{len(self.values) + i}" for i in range(len(results))]
        unpack = "," if len(names) == 1 and "split" in text else ""
        self.program.lines.append(f"{', '.join(names)}{unpack} = {text}")
        self.values |= zip(names, results)
        self.unused = [y for y in self.unused if y != x] + names[:: self.pick((-1, 1))]
        if self.is_rounded or x in self.rounded:
            self.rounded.update(filter(self.is_float, names))

    def dim(self, t):
        return self.random.randrange(max(t.ndim, 1)) - self.pick((0, max(t.ndim, 1)))

    def dims(self, t):
        return tuple(self.random.sample(range(t.ndim), self.random.randint(1, max(t.ndim, 1))))

    def k(self, t, dim):
        return min(self.pick((2, 1, 3, 8, 9, 20, 70)), t.shape[dim] if t.ndim else 1)

    def partner(self, t, dtype=None):
        """A tensor that broadcasts with `t`: one that exists, where possible."""
        known = [
            name
            for name, other in self.values.items()
            if name not in self.rounded and other.ndim <= t.ndim
            if all(a in (1, b) or b == 1 for a, b in zip(other.shape[::-1], t.shape[::-1]))
            if dtype is None or other.dtype == getattr(torch, dtype)
        ]
        if known and self.chance(0.65):
            return self.pick(known[::-1])
        shape = [1 if self.chance(0.3) else n for n in t.shape[self.pick((0, 0, 1, 2)) :]]
        return self.input(shape, dtype or (self.pick(DTYPES) if self.chance(0.2) else self.dtype))

    def operand(self, t):
        return self.pick(("2", "-1", "0", "3.0")) if self.chance(0.25) else self.partner(t)

    def small(self, x):
        """Text for a value that can be summed or multiplied exactly."""
        t = self.values[x]
        is_large = t.is_floating_point() and (t[t.isfinite()].abs() > LARGEST_EXACT).any()
        return f"{x}.clamp(-4, 4)" if is_large else x

    def index(self, t, dim, shape):
        return f"({self.input(shape, 'int64')} % {t.shape[dim]})"


def view(w, x, t):
    dim, other, n = w.dim(t), w.dim(t), w.pick((2, 3, 4, 1))
    length = t.shape[dim] if t.ndim else 1
    start, stop = w.pick((None, 1, 2, -3, length // 2)), w.pick((None, -1, 3, length // 2))
    along = ":, " * (dim % max(t.ndim, 1))
    return x + w.pick(
        (
            f".transpose({dim}, {other})",
            f".permute({w.random.sample(range(t.ndim), t.ndim)})",
            f".flatten({min(dim, other)}, {max(dim, other)})",
            f".flatten({dim})",
            f".unflatten({dim}, (-1, {n}))",
            f".unflatten({dim}, ({n}, -1))",
            f".reshape({t.shape[::-1]})".replace("torch.Size", ""),
            f"[{along}{start}:{stop}:{w.pick((1, 1, 2, 3))}]",
            f".select({dim}, {w.pick((0, -1, length // 2))})",
            f".unsqueeze({dim})",
            f"[..., None].expand(*{x}.shape, {n})",
            f".flip({dim})",
            f".unfold({dim}, {n}, {w.pick((1, 2, n))})",
            f".split({length // 2 + 1}, {dim})",
            f".diagonal({w.pick((0, 1))}, {dim}, {other})",
            ".contiguous()",
        )
    )


def arithmetic(w, x, t):
    other = w.operand(t)
    forms = (
        "{} + {}",
        "{} - {}",
        "{} * {}",
        "{1} - {0}",
        "torch.maximum({}, {})",
        "{}.clamp(max={})",
    )
    forms += ("-{}", "{}.abs()", "{}.relu()", "{} // 3", "{} % 4")
    rare: tuple[str, ...] = ("{} // 2",)
    if t.is_floating_point():
        rare += ("{} % {}", "{}.fmod({})", "{} // 1.5", "{} % -2.5")
    elif t.dtype != torch.bool:  # for which tracing rejects these
        rare += ("{} >> 1", "{} << 2", "{0} >> ({0} & 3)", "{0} << {0}", "{} ** 5", "{}.fmod(3)")
    return w.pick((*forms, w.pick(rare), w.pick(rare))).format(x, other)


def comparison(w, x, t):
    return f"{x} {w.pick(('>', '<=', '==', '!=', '&', '|'))} {w.operand(t)}"


def cast(w, x, t):
    dtype = w.pick(DTYPES)
    is_undefined = t.is_floating_point() and "int" in dtype and not ((t >= 0) & (t < 100)).all()
    return None if is_undefined else f"{x}.to(torch.{dtype})"


def select(w, x, t):
    mask = w.partner(t, "bool") if w.chance(0.6) else f"{w.partner(t)} > 0"
    fill = w.pick(("-inf", "0", "inf")) if t.is_floating_point() else "1"
    forms = (f"torch.where({mask}, {x}, {fill})", f"{x}.masked_fill({mask}, {fill})")
    return w.pick(forms) if w.chance(0.6) else f"torch.where({mask}, {w.partner(t)}, {x})"


def extreme(w, x, t):
    return f"{x}.{w.pick(('amax', 'amin'))}({w.dims(t)}, {w.chance(0.5)})"


def total(w, x, t):
    if w.chance(0.2):
        return f"{x}.{w.pick(('any', 'all'))}({w.dim(t)})"
    if t.dtype.itemsize == 2:  # eager rounds a half-precision sum on the way, in some layouts
        return f"{w.small(x)}.float().sum({w.dims(t)})"
    return w.small(x) + w.pick(
        (f".sum({w.dims(t)}, {w.chance(0.5)})",) * 3
        + (f".cumsum({w.dim(t)})", f".nansum({w.dim(t)})")
    )


def topk(w, x, t):
    dim = w.dim(t)
    return f"{x}.topk({w.k(t, dim)}, {dim}, {not w.chance(0.3)})" + w.pick(("", "", "[0]", "[1]"))


def ranking(w, x, t):
    dim, keep = w.dim(t), w.chance(0.5)
    k, end = w.k(t, dim), ":, " * (dim % max(t.ndim, 1))
    end += w.pick((f":{k}", f"-{k}:", f"{k - 1}", "-1", ":"))
    return x + w.pick(
        (
            f".max({dim}, {keep})",
            f".min({dim}, {keep})",
            f".argmax({w.pick((dim, None))})",
            f".argmin({dim}, {keep})",
            f".sort(dim={dim}, descending={keep}, stable=True)[{w.pick((0, 1))}][{end}]",
            f".detach().kthvalue({k}, {dim}, {keep})[0]",
        )
    )


def running(w, x, t):
    dim = w.dim(t)
    forms = (f"{x}.cummax({dim})", f"{x}.cummin({dim})", f"{x}.clamp(-1, 1).cumprod({dim})")
    return w.pick((*forms, f"({x} > 0).cumsum({dim})"))


def search(w, x, t):
    members = w.input([w.pick(w.lengths)], w.dtype)
    if w.chance(0.4):
        return f"torch.isin({x}, {members})"
    return f"torch.bucketize({x}, {members}.nan_to_num().sort()[0], right={w.chance(0.5)})"


def sampler(w, x, t):
    """No running sum of a softmax of whole numbers comes near these budgets."""
    dim = w.dim(t) % max(t.ndim, 1)
    rank = w.index(t, dim, [1 if d == dim else n for d, n in enumerate(t.shape)])
    ranks = f"torch.arange(s.shape[{dim}]).view({[-1, *[1] * (t.ndim - dim - 1)]})"
    masks = [f"{ranks} {w.pick(('>=', '<', '==', '>'))} {w.pick((rank, 1, 3))}"]
    masks += [f"s < s.gather({dim}, {rank})"]
    if t.dtype == torch.float32:
        masks += [f"s.softmax({dim}).cumsum({dim}) {w.pick(('<=', '>', '>='))} 0.61803"] * 2
    masked = f"s.masked_fill({w.pick(masks)}, 0)"
    body = w.pick((f"s.scatter({dim}, at, {masked})", f"({masked}, at.gather({dim}, {rank}))"))
    return f"(lambda s, at: {body})(*{x}.sort(dim={dim}, descending={w.chance(0.6)}, stable=True))"


def product(w, x, t):
    if t.ndim == 0 or t.dtype == torch.bool:
        return None
    if w.chance(0.25):
        return f"{w.small(x)} @ {w.small(x)}.mT"
    batch = [n if w.chance(0.6) else 1 for n in t.shape[:-2]] * w.chance(0.4)
    shape = [t.shape[-1]] if w.chance(0.1) else [*batch, t.shape[-1], w.pick(w.lengths)]
    if extent(shape) > 4 * MOST_ELEMENTS:
        return None
    return f"{w.small(x)} @ {w.input(shape, str(t.dtype).removeprefix('torch.'))}"


def gather(w, x, t):
    dim, n = w.dim(t), w.pick((2, 1, 5))
    if w.chance(0.5):
        source = w.partner(t)
        return f"{source}.expand_as({x}).gather({dim}, {x}.topk({w.k(t, dim)}, {dim})[1])"
    return f"{x}.index_select({dim}, {w.index(t, dim, [n])})"


def scatter(w, x, t):
    dim = w.dim(t)
    found = f"{x}.topk({w.k(t, dim)}, {dim}, {not w.chance(0.3)})"
    forms = ("{0}[1], 1", "*{0}[::-1]", "{0}[1], -{0}[0]")
    return f"torch.zeros_like({x}).scatter({dim}, {w.pick(forms).format(found)})"


def join(w, x, t):
    dim = w.dim(t)
    return w.pick(
        (
            f"torch.cat([{x}, {x}.flip({dim})], {dim})",
            f"torch.cat([{x}.narrow({dim}, 0, 1), {x}], {dim})",
            f"torch.cat([{x}, *{x}.chunk({w.pick((2, 6))}, {dim})], {dim})",
            f"torch.stack([{x}, -{x}], {dim})",
            f"F.pad({x}, ({w.pick((1, 0, -1))}, {w.pick((0, 2))}))",
            f"{x}.slice_scatter({x}.narrow({dim}, 0, {x}.shape[{dim}] - 1), {dim}, 1)",
            f"{x}.repeat({[w.pick((1, 2)) for _ in t.shape]})",
        )
    )


def smooth(w, x, t):
    """Ordering by a softmax or a sigmoid of whole numbers is safe: the gaps are wide."""
    if t.dtype not in (torch.float32, torch.float64):
        return None
    dim, w.is_rounded = w.dim(t), True
    x = f"{x}.clamp(-6, 6)" if w.small(x) != x or (t[t.isfinite()].abs() > 6).any() else x
    form = w.pick((f"{x}.softmax({dim})", f"{x}.log_softmax({dim})", f"{x}.sigmoid()"))
    if w.chance(0.6):
        return f"{form}.topk({w.k(t, dim)}, {dim})"
    functions = f"{x}.atan()", f"{x}.abs() ** 1.5", f"0.9 ** {x}", f"{x}.logcumsumexp({dim})"
    return w.pick((form, f"{x}.mean({dim})", f"{x}.logsumexp({dim})", f"{x} / 3", *functions))


def write_in_place(w, x, t):
    is_input = t.untyped_storage().data_ptr() in {
        w.values[name].untyped_storage().data_ptr() for name in w.program.inputs
    }
    return None if is_input or not t.is_contiguous() or w.rounded else f"{x}.clamp_(max=2)"


CONTINUOUS = (view, view, extreme, join)
STEPS = (arithmetic, topk, view, select, extreme, product, view, view, arithmetic, topk, total)
STEPS += (ranking, comparison, cast, gather, scatter, join, smooth, product, write_in_place)
STEPS += (running, search, sampler)


def write_program(random):
    return Writer(random).write()
