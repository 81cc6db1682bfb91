"""The CUDA emulator's instructions give what Python, NumPy and PyTorch compute."""

import math
import operator
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.emulator import CHECKS, compiled, fresh_gpu, needs_emulator

pytestmark = needs_emulator

KERNEL = """
.version 8.1
.target sm_89
.address_size 64
.entry k(.param .u64 table) {{
  .reg .b16 a16, b16, c16, d16;
  .reg .b32 a32, b32, c32, d32, e32, i, j;
  .reg .b64 a64, b64, c64, d64, row;
  .reg .pred p, q;
  mov.u32 i, %ctaid.x;
  mov.u32 j, %tid.x;
  mad.lo.u32 i, i, 256, j;
  ld.param.u64 row, [table];
  mad.wide.u32 row, i, 32, row;
  {loads}
  {instructions};
  st.global.b{bits} [row+24], d{bits};
}}
"""
LOADS = "".join(f"ld.global.b{n} {x}{n}, [row+{8 * i}];" for i, x in enumerate("abc") for n in (16, 32, 64))


@pytest.fixture
def gpu():
    with fresh_gpu() as gpu:
        yield gpu


def run(gpu, instructions, *columns):
    """The bits of d for each row of a, b and c. Registers are named for their width, as in a32."""
    bits = int(re.findall(r"\bd(\d+)", instructions)[-1])
    rows = len(columns[0])
    table = np.zeros((-(-rows // 256) * 256, 4), "u8")
    for i, column in enumerate(columns):
        table[:rows, i] = column.ravel()
    ptx = KERNEL.format(loads=LOADS, instructions=instructions, bits=bits)
    address = gpu.upload(table)
    gpu.launch(gpu.kernel("k", ptx.encode()), len(table) // 256, 256, address)
    return gpu.download(address, "u8", *table.shape)[:rows, 3].astype(f"u{bits // 8}")


def signed(value, bits):
    value %= 1 << bits
    return value - (value >> bits - 1 << bits)


def quotient(a, b):
    return math.trunc(Fraction(a, b))


def integers():
    """Three columns, in which every pair of edge values meets."""
    edges = [0, 1, 5, 16, 31, 32, 33, 64, 255]
    edges += [value for n in (16, 32, 64) for value in (2**n - 1, 2 ** (n - 1), 2 ** (n - 1) - 1)]
    random = np.random.default_rng(0)
    columns = random.integers(0, 2**64, (3, 512), "u8")
    columns[:2, : len(edges) ** 2] = np.reshape(np.meshgrid(*[np.array(edges, "u8")] * 2), (2, -1))
    columns[1:, -100:] = random.integers(0, 40, (2, 100))
    return columns


# Each takes its sources as the type reads them, and the type's bits. None stands for an unspecified result.
ARITHMETIC = {
    "add.T d, a, b": lambda a, b, c, n: a + b,
    "sub.T d, a, b": lambda a, b, c, n: a - b,
    "mul.lo.T d, a, b": lambda a, b, c, n: a * b,
    "mul.hi.T d, a, b": lambda a, b, c, n: a * b >> n,
    "mad.lo.T d, a, b, c": lambda a, b, c, n: a * b + c,
    "mad.hi.T d, a, b, c": lambda a, b, c, n: (a * b >> n) + c,
    "div.T d, a, b": lambda a, b, c, n: quotient(a, b) if b else None,
    "rem.T d, a, b": lambda a, b, c, n: a - quotient(a, b) * b if b else None,
    "min.T d, a, b": lambda a, b, c, n: min(a, b),
    "max.T d, a, b": lambda a, b, c, n: max(a, b),
    "setp.lt.T p, a, b; selp.T d, 1, 0, p": lambda a, b, c, n: a < b,
    "setp.ge.T p|q, a, b; mov.T d, c; @!q add.T d, d, 7": lambda a, b, c, n: c + 7 * (a >= b),
    "and.b32 i, b32, 127; shr.T d, a, i": lambda a, b, c, n: a >> (b & 127),
}


def check_integers(gpu, instructions, expected, read=int):
    columns = integers()
    results = run(gpu, instructions, *columns)
    for *row, result in zip(*columns.tolist(), results.tolist(), strict=True):
        wanted = expected(*map(read, row))
        assert wanted is None or result == wanted % (1 << 8 * results.itemsize), (instructions, row)


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(gpu, kind):
    n = int(kind[1:])
    for form, expected in ARITHMETIC.items():
        check_integers(
            gpu,
            re.sub(r"(?<= )([abcd])\b", rf"\g<1>{n}", form).replace("T", kind),
            lambda *row, expected=expected: expected(*row, n),
            lambda x: signed(x, n) if kind[0] == "s" else x % 2**n,
        )


def permuted(a, b, selectors):
    source = (b % 2**32 << 32 | a % 2**32).to_bytes(8, "little")
    nibbles = [selectors >> 4 * i & 15 for i in range(4)]
    return int.from_bytes([255 * (source[x & 7] >> 7) if x & 8 else source[x] for x in nibbles], "little")


def inserted(field, base, position, length):
    mask = 2**length - 1 << position
    return base & ~mask | field << position & mask


def test_bits_and_widths(gpu):
    low = 2**32 - 1
    for instructions, expected in {
        "mul.wide.s16 d32, a16, b16": lambda a, b, c: signed(a, 16) * signed(b, 16),
        "mul.wide.u32 d64, a32, b32": lambda a, b, c: (a & low) * (b & low),
        "mad.wide.s32 d64, a32, b32, c64": lambda a, b, c: signed(a, 32) * signed(b, 32) + c,
        "add.cc.u32 i, a32, b32; addc.u32 d32, c32, 0": lambda a, b, c: c + ((a & low) + (b & low) >> 32),
        "sub.cc.u64 d64, a64, b64; subc.u64 d64, c64, 0": lambda a, b, c: c - (a < b),
        "abs.s32 d32, a32": lambda a, b, c: abs(signed(a, 32)),
        "neg.s64 d64, a64; not.b64 d64, d64; xor.b64 d64, d64, b64": lambda a, b, c: ~-a ^ b,
        "shl.b16 d16, a16, b32": lambda a, b, c: a << min(b & low, 99),
        "shl.b64 d64, a64, b32": lambda a, b, c: a << min(b & low, 99),
        "shf.l.wrap.b32 d32, a32, b32, c32": lambda a, b, c: (b << 32 | a & low) << c % 32 >> 32,
        "shf.r.clamp.b32 d32, a32, b32, c32": lambda a, b, c: (b << 32 | a & low) >> min(c & low, 32),
        "popc.b64 d32, a64": lambda a, b, c: a.bit_count(),
        "clz.b32 d32, a32": lambda a, b, c: 32 - (a & low).bit_length(),
        "bfind.s32 d32, a32": lambda a, b, c: max(signed(a, 32), ~signed(a, 32)).bit_length() - 1,
        "bfind.shiftamt.u64 d32, a64": lambda a, b, c: 64 - a.bit_length() if a else -1,
        "brev.b32 d32, a32": lambda a, b, c: int(f"{a & low:032b}"[::-1], 2),
        "bfe.u32 d32, a32, b32, c32": lambda a, b, c: ((a & low) >> b % 256) % 2 ** (c % 256),
        "bfe.s32 d32, a32, b32, c32": lambda a, b, c: c % 256 and signed(signed(a, 32) >> b % 256, c % 256),
        "bfi.b64 d64, a64, c64, b32, 12": lambda a, b, c: inserted(a, c, b % 256, 12),
        "prmt.b32 d32, a32, b32, c32": permuted,
        "lop3.b32 d32, a32, b32, c32, 0xEA": lambda a, b, c: a & b | c,
        "lop3.b32 d32, a32, b32, c32, 0x1A": lambda a, b, c: (a & b | c) ^ a,
        "dp4a.s32.u32 d32, a32, b32, c32": lambda a, b, c: (
            c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24))
        ),
        "mov.b64 {i, j}, a64; mov.b64 d64, {j, i}": lambda a, b, c: a << 32 | a >> 32,
        "mov.b64 {_, c16, _, _}, a64; mov.b32 d32, {b16, c16}": lambda a, b, c: a & 0xFFFF0000 | b & 0xFFFF,
        "cvt.s64.s8 d64, a16": lambda a, b, c: signed(a, 8),
        "cvt.s16.u64 d32, a64": lambda a, b, c: signed(a, 16),
        "cvt.u32.u16 d32, a64": lambda a, b, c: a & 0xFFFF,
        "cvt.sat.s8.s32 d32, a32": lambda a, b, c: min(max(signed(a, 32), -128), 127),
        "ld.global.s8 d64, [row+1]": lambda a, b, c: signed(a >> 8, 8),
        "ld.v2.u16 {e32, d32}, [row+8]": lambda a, b, c: b >> 16 & 0xFFFF,
        "and.b32 i, a32, 1; mov.b32 d32, 4; T: .branchtargets A, B; brx.idx i, T; A: mov.b32 d32, 5; B:": (
            lambda a, b, c: 5 - a % 2
        ),
    }.items():
        check_integers(gpu, instructions, expected)


def floats(dtype, seed=0):
    """Every magnitude, many of them moderate, with ties and the special values."""
    random = np.random.default_rng(seed)
    special = [
        0,
        -0.0,
        np.inf,
        -np.inf,
        np.nan,
        1e-40,
        -1e-40,
        0.5,
        1.5,
        2.5,
        -2.5,
        65520,
        2**31,
        464,
        2**-10,
    ]
    values = np.concatenate(
        [
            random.choice(special, 256),
            random.standard_normal(1024) * 2.0 ** random.integers(-150, 128, 1024),
            random.standard_normal(1024) * 2.0 ** random.integers(-12, 10, 1024),
            random.integers(-4096, 4096, 1024) / 64,
        ]
    )
    return torch.tensor(values).to(dtype)


def check_floats(gpu, instructions, expected, *sources):
    columns = [x.view(torch.uint8).numpy().view(f"u{x.nbytes // len(x)}") for x in sources]
    bits = run(gpu, instructions, *columns).view("u1")
    results = torch.from_numpy(bits).view(expected.dtype).view(expected.shape).double()
    expected = expected.double()
    same = (results == expected) & (
        results.signbit() == expected.signbit()
    ) | results.isnan() & expected.isnan()
    assert same.all(), (instructions, results[~same][:3], expected[~same][:3])


@pytest.mark.parametrize(
    ("kind", "dtype", "n"),
    [
        ("f32", torch.float32, 32),
        ("f64", torch.float64, 64),
        ("f16", torch.float16, 16),
        ("f16x2", torch.float16, 32),
        ("bf16x2", torch.bfloat16, 32),
    ],
)
def test_float_arithmetic(gpu, kind, dtype, n):
    a, b = (floats(dtype, seed).view(-1, n // 8 // dtype.itemsize) for seed in (0, 1))
    for name, function in {"add": operator.add, "sub": operator.sub, "mul": operator.mul}.items():
        check_floats(gpu, f"{name}.rn.{kind} d{n}, a{n}, b{n}", function(a, b), a, b)
    check_floats(gpu, f"neg.{kind} d{n}, a{n}", -a, a)
    zeros = (a == 0) & (b == 0)
    check_floats(gpu, f"max.{kind} d{n}, a{n}, b{n}", torch.where(zeros, a + b, a.fmax(b)), a, b)
    check_floats(gpu, f"min.{kind} d{n}, a{n}, b{n}", torch.where(zeros, -(-a - b), a.fmin(b)), a, b)
    if n < 64:
        check_floats(gpu, f"set.ltu.{kind}.{kind} d{n}, a{n}, b{n}", (~(a >= b)).to(dtype), a, b)
    # One rounding leaves the product's error, where two would leave 0.
    eps = torch.finfo(dtype).eps
    x, y = torch.full_like(a, 1 + eps), torch.full_like(a, -1 - 2 * eps)
    check_floats(gpu, f"fma.rn.{kind} d{n}, a{n}, a{n}, b{n}", torch.full_like(a, eps**2), x, y)


def test_float_modifiers(gpu):
    a, b = floats(torch.float32), floats(torch.float32, 1)

    def flushed(x):
        return torch.where(x.abs() < 2**-126, x * 0, x)

    check_floats(gpu, "mul.ftz.f32 d32, a32, b32", flushed(flushed(a) * flushed(b)), a, b)
    check_floats(gpu, "add.sat.f32 d32, a32, b32", (a + b).nan_to_num(0).clamp(0, 1) + 0, a, b)
    check_floats(gpu, "div.rn.f32 d32, a32, b32", a / b, a, b)
    check_floats(gpu, "copysign.f32 d32, a32, b32", b.copysign(a), a, b)
    exact = a.double() * b.double()
    below = torch.where(a * b > exact, (a * b).nextafter(torch.tensor(-math.inf)), a * b)
    check_floats(gpu, "mul.rm.f32 d32, a32, b32", below, a, b)
    check_floats(gpu, "mul.rp.f32 e32, a32, b32; mul.f32 d32, a32, b32", a * b, a, b)


def test_conversions(gpu):
    a, b = floats(torch.float32), floats(torch.float32, 1)
    pairs = torch.stack([b, a], 1)
    codes = torch.arange(65536, dtype=torch.int32).to(torch.int16)
    for kind, dtype in {"f16": torch.float16, "bf16": torch.bfloat16}.items():
        check_floats(gpu, f"cvt.rn.{kind}.f32 d16, a32", a.to(dtype), a)
        check_floats(gpu, f"cvt.rn.{kind}x2.f32 d32, a32, b32", pairs.to(dtype), a, b)
        check_floats(gpu, f"cvt.f32.{kind} d32, a16", codes.view(dtype).float(), codes)
    for kind, dtype in {"e4m3x2": torch.float8_e4m3fn, "e5m2x2": torch.float8_e5m2}.items():
        largest = torch.finfo(dtype).max
        narrow = pairs.clamp(-largest, largest).to(dtype)
        check_floats(gpu, f"cvt.rn.satfinite.{kind}.f32 d16, a32, b32", narrow, a, b)
        check_floats(gpu, f"cvt.rn.f16x2.{kind} d32, a16", codes.view(dtype).half(), codes)
    for mode, function in {
        "rni": torch.round,
        "rzi": torch.trunc,
        "rmi": torch.floor,
        "rpi": torch.ceil,
    }.items():
        check_floats(gpu, f"cvt.{mode}.f32.f32 d32, a32", function(a), a)
        clamped = function(a).double().nan_to_num(0).clamp(-(2**31), 2**31 - 1)
        check_floats(gpu, f"cvt.{mode}.s32.f32 d32, a32", clamped.int(), a)
    whole = torch.from_numpy(integers()[0].view("i8"))
    check_floats(gpu, "cvt.rn.f32.s64 d32, a64", whole.float(), whole)
    check_floats(gpu, "cvt.rn.f64.u32 d64, a32", (whole % 2**32).double(), whole)
    # Rounding through a float would drop the last term, and then round the tie down.
    above_tie = torch.tensor([1 + 2**-11 + 2**-40], dtype=torch.float64)
    check_floats(gpu, "cvt.rn.f16.f64 d16, a64", torch.tensor([1 + 2**-10]).half(), above_tie)


@pytest.mark.parametrize(
    ("kind", "dtype", "depth"),
    [
        ("bf16", torch.bfloat16, 16),
        ("f16", torch.float16, 8),
        ("tf32", torch.float32, 8),
        ("e4m3", torch.float8_e4m3fn, 32),
        ("s8", torch.int8, 32),
    ],
)
def test_mma(gpu, kind, dtype, depth):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (
        torch.randint(-8, 8, shape, generator=generator) for shape in [(16, depth), (8, depth), (16, 8)]
    )
    # A float holds only every fourth of these sums, and the tensor cores round toward zero.
    c[0] = torch.tensor([1, -1]).repeat(4) * (2**25 + 2**20)
    expected = a @ b.T + c
    if kind != "s8":
        expected[0] -= expected[0].fmod(4)
    sums, sum_type = ("s32", torch.int32) if kind == "s8" else ("f32", torch.float32)

    def fragments(matrix):
        """One row for each lane, from 8 x 16 bytes for each register, down and then across."""
        words = matrix.to(dtype).view(torch.int32)
        return words.view(len(matrix) // 8, 8, -1, 4).permute(1, 3, 2, 0).reshape(32, -1)

    def accumulators(matrix):
        return matrix.to(sum_type).view(torch.int32).view(2, 8, 4, 2).permute(1, 2, 0, 3).reshape(32, 4)

    parts = [accumulators(c), fragments(a), fragments(b)]
    d, x, y = (
        "{" + ", ".join(f"r{4 * i + j}" for j in range(part.shape[1])) + "}" for i, part in enumerate(parts)
    )
    ptx = f""".version 8.4\n.target sm_89\n.entry k(.param .u64 table) {{
      .reg .b32 r<12>; .reg .b64 row;
      ld.param.u64 row, [table]; mov.u32 r0, %tid.x; mad.wide.u32 row, r0, 48, row;
      ld.v4.b32 {{r0, r1, r2, r3}}, [row]; ld.v4.b32 {{r4, r5, r6, r7}}, [row+16];
      ld.v2.b32 {{r8, r9}}, [row+32];
      mma.sync.aligned.m16n8k{depth}.row.col.{sums}.{kind}.{kind}.{sums} {d}, {x}, {y}, {d};
      st.v4.b32 [row], {d};
    }}"""
    table = torch.cat([torch.nn.functional.pad(part, (0, 4 - part.shape[1])) for part in parts], 1)
    address = gpu.upload(table.numpy())
    gpu.launch(gpu.kernel("k", ptx.encode()), 1, 32, address)
    assert gpu.download(address, "i4", 32, 12)[:, :4].tolist() == accumulators(expected).tolist()


@pytest.mark.parametrize("compression", [[], ["--no-compress"], ["--compress-mode=speed"]], ids=str)
def test_libdevice(gpu, compression):
    x = np.linspace(0.01, 20, 256, dtype="f4")
    singles, doubles = gpu.get("cuMemAlloc", 256 * 32), gpu.get("cuMemAlloc", 256 * 32)
    kernel = gpu.kernel("library", compiled(CHECKS / "kernels.cu", *compression))
    gpu.launch(kernel, 2, 128, gpu.upload(x), singles, doubles)
    x = x.astype("f8")
    expected = [np.exp(x), np.log(x), np.sin(x), np.cos(x * 65536), np.tanh(x), [math.erf(v) for v in x]]
    np.testing.assert_allclose(
        gpu.download(singles, "f4", 256, 8).T, [*expected, x**1.5, np.log1p(x)], rtol=4e-7
    )
    expected = [np.exp(x), np.log(x), np.sin(x * 2**40), x**1.5]
    np.testing.assert_allclose(gpu.download(doubles, "f8", 256, 4).T, expected, rtol=1e-15)


def test_lanes_diverge_and_meet_again(gpu):
    out = gpu.get("cuMemAlloc", 128 * 12)
    gpu.launch(gpu.kernel("diverge"), 2, 64, out)
    sums, steps = np.zeros((2, 128), int)
    for i in range(128):
        weights, n = [[2, 3, 5, 7, 11], range(0, -5, -1), range(i, i + 5)][i % 3], i + 1
        while n != 1:
            sums[i] += weights[steps[i] % 5]
            steps[i] += 1
            n = 3 * n + 1 if n % 2 else n // 2
    expected = [sums.tolist(), [-1] * 128, steps.reshape(4, 32).sum(1).repeat(32).tolist()]
    assert gpu.download(out, "i4", 128, 3).T.tolist() == expected


def test_shuffles_votes_and_reductions(gpu):
    x = np.random.default_rng(0).integers(-9, 4, 64, "i4")
    x[40] = 4
    out = gpu.get("cuMemAlloc", 64 * 48)
    gpu.launch(gpu.kernel("collectives"), 1, 64, gpu.upload(x), out)
    for thread, results in enumerate(gpu.download(out, "i4", 64, 12).tolist()):
        lane, warp = thread % 32, x[thread // 32 * 32 :][:32].tolist()
        half = range(lane & 16, (lane & 16) + 16)
        assert results == [
            warp[lane - 3 if lane >= 3 else lane],
            warp[lane + 3 if lane % 8 < 5 else lane],
            warp[lane ^ 5],
            warp[half[2]],
            signed(sum(1 << i for i in half if warp[i] > 0), 32),
            any(warp[i] == 4 for i in half),
            all(warp[i] != 4 for i in half),
            signed(sum(1 << i for i in range(32) if warp[i] == warp[lane]), 32),
            min(warp[i] for i in half),
            (x > 0).sum(),
            0,
            1,
        ]


def test_atomics(gpu):
    x = np.random.default_rng(0).integers(-1000, 1000, 3 * 50, "i4")
    out = gpu.upload(np.zeros(6, "i4"))
    gpu.launch(gpu.kernel("atomics"), 3, 50, gpu.upload(x), out)
    expected = [x.sum(), x.min(), x[x < 0].max(), np.bitwise_xor.reduce(x), 50, 300]
    assert gpu.download(out, "i4", 6).tolist() == expected


def test_a_spinning_warp_gives_way(gpu):
    out = gpu.upload(np.zeros(1, "i4"))
    gpu.launch(gpu.kernel("relay"), 1, 128, out)
    assert gpu.download(out, "i4", 1) == 1234
