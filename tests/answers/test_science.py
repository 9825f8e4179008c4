from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpokit import is_correct
from grpokit.answers.gold import gold_answer
from rewards.correctness import correctness_reward_func
from rewards.format import boxed_format_reward_func


def pays(answer, gold):
    return is_correct(f"<answer>{answer}</answer>", gold)


def matrix(*rows):
    return r"\begin{pmatrix}" + r" \\ ".join(rows) + r"\end{pmatrix}"


# fmt: off
EQUAL = [
    (r"10\sqrt{2} m", r"10\sqrt{2}"), (r"36\pi", r"36\pi \text{ square units}"), ("5 square meters", "5 m^2"),
    ("6.02e23", 6.02e23), ("10^{-6}", "0.000001"), ("1.7E+4", "17000"), ("1.7 x 10^4", "1.7e4"), ("1.7*10**4", "1.7e4"),
    (r"\frac{3.4e4}{2}", "1.7e4"), (r"\sqrt{4e-40}", "2e-20"), ("1.5e-20x", r"1.5 \times 10^{-20} x"),
    (r"6.6 \times 10^{-34} \text{ J} \cdot \text{s}", "6.6e-34"), ("3e8", r"3 \times 10^{8} \mathrm{~m/s}"),
    ("9.8 m s^{-2}", "9.8 m/s²"), ("576\\pi", r"576\pi\;m^{2}"), (r"576\pi \text{ m}^2", r"576\pi\;m^{2}"),
    (r"2\sqrt{3} cm", r"\sqrt{12}"), ("√12", r"2\sqrt{3}"), ("1.4142135623730951", r"\sqrt{2}"), ("5 KM", "5 km"),
    (r"\sqrt{2} \text{ inches}", r"\frac{2}{\sqrt{2}}"), ("5 N", "5"), ("11", "11 (trees)"), ("M/m", r"\frac{M}{m}"),
    ("-r+R", "R-r"), ("mgh", "m g h"), ("2 g m", "2 m g"), ("2ω", r"2\omega"), (r"\frac{GMm}{r^2}", "G M m / r^2"),
    ("0.5 m v^2", r"\frac{1}{2} m v^{2}"), (r"\frac{2e-1}{e}", r"2-\frac{1}{e}"), ("E/2", r"\frac{E}{2}"),
    ("I R", "R I"), (r"\frac{2R}{2}", r"R \cdot 1"), ("v_0/2", r"\frac{v_{0}}{2}"), ("NEW YORK", "New York"),
    ("x-ray", "X-ray"), ("b", "B"), ("input/output", "Input/Output"), ("apollo 11", "Apollo 11"), ("16:30", "4:30 pm"),
    ("04:30", "4:30"), ("4:30", "4:30 PM"), ("4:00 PM", "4 p.m."), ("At 4:30 pm.", "4:30"), ("6:8", "3:4"),
    ("1/10", "1:10"), ("So x = 3", "x=3"), ("x = 6/2 = 3", "x=3"), ("y = 1 + 2x", "y=2x+1"), ("x ≥ 2", r"[2, \infty)"),
    ("x<1 or x>2", r"(-\infty, 1) \cup (2, \infty)"), (r"-1 \le x < 3", "[-1, 3)"),
    ("A = " + matrix("1", r"\frac{4}{2}"), "A=" + matrix("1", "2")), ("]]", "] ]"), (") >", ") >"),
    ("city of paris", ["Paris", "City of Paris"]), ("dy/dx", r"\frac{dy}{dx}"), (r"\frac{dy}{dx} = 2x", "dy/dx = 2x"),
    ("NO", "No"), ("uk", "UK"), ("2 l", "2 L"), ("18 KG", "18 kg"), ("2 m", "2m"), ("2x", r"\frac{d}{dx} x^2"),
    ("ln(2)", r"\ln 2"), ("pi/4", r"\frac{\pi}{4}"), ("x**2 + 1", "1+x^2"), ("2*sin(x)", r"2\sin x"),
    ("H₂O", "H_2O"), ("CO2", r"\text{CO}_{2}"), ("5 ohms", r"5\,\Omega"), (r"\left|x\right|", "|x|"),
    (r"\Gamma(5)", "24"), ("y'", "y'"), ("'y'", "y"), (r"\frac{pi}{2}", r"\pi/2"), ("2Γ", r"2\Gamma"),
    ("exp(-x)", "e^{-x}"), ("e^{-x}", "exp(-x)"), (r"\sin x", "sin(x)"), ("infinity", r"\infty"),
    ("(-inf, 2)", r"(-\infty, 2)"), (r"0.\overline{3}", "1/3"), (r"\frac{7}{6}", r"1.1\overline{6}"),
    (r"-2.\overline{09}", "-23/11"), (r"1.2\mathrm{e}{-5}", "0.000012"),
]
DIFFERENT = [
    ("0.5", "0.5 m g"), ("5 cubic meters", "5 square meters"), ("2 N m", "2 N/m"), ("x<1e-20", "x<2e-20"),
    ("0", r"\frac{1}{20!}"), ("2^{100}+1", "2^{100}"), (r"10^{-20}\pi", r"10^{-21}\pi"), ("(1e-20, 1)", "(2e-20, 1)"),
    ("1e-20 x", "2e-20 x"), (r"x = 2^{-70}", r"x = 2^{-71}"), ("5 m^3", "5 m^2"), ("5 m³", "5 m²"), ("5 cm", "5 cm^2"),
    ("9.8 m/s", "9.8 m/s^2"), ("2.5 mJ", "2.5 MJ"), (r"\sqrt{2} \text{ cm}", r"\sqrt{2} \text{ m}"), ("3", "3 t"),
    (r"\frac{1}{2} h", r"\frac{1}{2} t"), ("2", "2 m g"), ("2r", "2R"), ("r", "R"), ("mgh", "Mgh"), ("e_1", "E_1"),
    (r"\omega", r"\Omega"), (r"2\delta", r"2\Delta"), ("G m^2", "G M m"), ("e/2", "E/2"), ("9:00", "4:30"),
    ("4:30 or 5:30", "4:30"), ("16:30", "4:30 am"), ("4 am", "4 pm"), ("4:30 pm", "4 pm"), ("2:20", "1:10"),
    ("X = 3", "x=3"), ("x_2=3", "x_1=3"), (r"y=\frac{1}{2}", r"x=\frac{1}{2}"), (r"y=\pi", r"x=\pi"),
    ("x>5", r"(-\infty, 5)"), ("1 or 2", "(1, 2)"), ("x<5", "5"), ("maybe x<5", r"(-\infty, 5)"),
    ("A=" + matrix("1", "3"), "A=" + matrix("1", "2")), ("B=" + matrix("1", "2"), "A=" + matrix("1", "2")),
    ("1=1", r"\det" + matrix("1 & 2", "3 & 4") + "=-2"), ("] )", "] ]"), ("Rome", ["Paris", "City of Paris"]),
    ("1", [1, 2]), ("Co", "CO"), ("HF", "Hf"), ("2M", "2m"), ("2m", "2M"), ("3 G", "3 g"), ("dx/dy", r"\frac{dy}{dx}"),
    ("0", r"\frac{dy}{dx}"), (r"\frac{\partial g}{\partial x}", r"\frac{\partial f}{\partial x}"),
    (r"\frac{dy}{dt} = 2x", r"\frac{dy}{dx} = 2x"), (r"\frac{d^2y}{dt^2}", r"\frac{d^2y}{dx^2}"),
    (r"\frac{\mathrm{d}v}{\mathrm{d}t}", r"\frac{\mathrm{d}x}{\mathrm{d}t}"),
    (r"\frac{d\theta}{dt}", r"\frac{d\phi}{dt}"), (r"\frac{d}{dx} y", r"\frac{d}{dt} y"),
    (r"\gamma", r"\Gamma"), ("N!", "n!"), ("y", "y'"), ("y'", "y''"), ("1/15", "2:30"), ("1/10", "1:10 pm"),
    ("CO", "CO_2"), ("x**3", "x^2"), (r"2\omega", r"2\,\Omega"), ("Co2", "CO_2"), (r"\cos x", "sin(x)"),
    ("-infinity", r"\infty"), (r"0.\overline{3}", "0.3"), ("0.3", r"0.\overline{3}"), ("1.2", r"1.2\mathrm{e}{-5}"),
]
# fmt: on


@pytest.mark.parametrize(("answer", "gold"), EQUAL)
def test_equal_values(answer, gold):
    assert pays(answer, gold)


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_different_values(answer, gold):
    assert not pays(answer, gold)


RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
NOTATIONS = st.sampled_from(
    [
        lambda digits, power: f"{digits}e{power}",
        lambda digits, power: f"{digits.scaleb(power):f}",
        lambda digits, power: rf"{digits} \times 10^{{{power}}}",
        lambda digits, power: rf"${digits}\cdot10^{{{power}}}\,\mathrm{{J}}$",
        lambda digits, power: f"{digits} × 10{str(power).translate(RAISED)}",
        lambda digits, power: rf"\frac{{{digits}}}{{10^{{{-power}}}}}",
        lambda digits, power: rf"\frac{{{int(digits * 10_000)}}}{{10^{{{4 - power}}}}}",
    ]
)


@given(st.integers(100, 999), st.integers(-40, 40), NOTATIONS, NOTATIONS, st.sampled_from(["0.99", "1.01"]))
def test_a_value_equals_itself_and_none_that_differs_by_one_percent(digits, power, one, other, factor):
    value = Decimal(digits) / 100
    assert pays(one(value, power), other(value, power))
    assert not pays(one(value * Decimal(factor), power), other(value, power))


@pytest.mark.parametrize("tag", ["think", "reasoning"])
def test_only_what_follows_the_thinking_is_the_answer(tag):
    texts = [r"<T>\boxed{1}?</T> \boxed{2}", r"<T>So \boxed{2}", r"<T>\boxed{2}</T> No idea.", "<T>1 + 1</T>\n2"]
    texts = [text.replace("T>", f"{tag}>") for text in texts]
    assert correctness_reward_func(texts, texts, ["2"] * 4, answer_tag="boxed", reasoning_tag=tag) == [2, 0, 0, 2]
    assert boxed_format_reward_func(texts, reasoning_tag=tag) == [0.5, 0, 0, 0]
    assert not is_correct("<think>I will write <answer>2</answer>", "2")


def test_boxes_in_a_solution():
    solutions = [r"So $\boxed 25$.", r"\fbox{3}.", r"$\boxed \frac{1}{2}$", r"\boxed9", r"$\boxed x$ it is"]
    assert list(map(gold_answer, solutions)) == ["25", "3", r"\frac{1}{2}", "9", "x"]
