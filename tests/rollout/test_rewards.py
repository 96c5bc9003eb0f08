import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_mpo import UserError, answer_reward
from megatron_mpo.data.limits import BadExample
from megatron_mpo.rollout.rewards import formulas
from megatron_mpo.rollout.rewards.boxes import iou_reward
from tests.support.online import rewarded, rewards_of


@pytest.mark.parametrize(
    ("text", "truth", "is_right"),
    [
        ("A cat is not it.\nFinal answer: B", "B", True),
        ("**Final answer:** (b) the dog", "B", True),
        ("The answer is B.", "(B)", True),
        ("Final answer: A or B", "A", False),
        ("A dog", "A", False),
        ("The answer is C. No, wait.\nFinal answer: D", "C", False),
        ("<think>Final answer: 3</think><answer>4</answer>", 4, True),
        (r"So \boxed{\frac{1}{2}}.", "0.5", True),
        (r"\boxed{\text{blue}}", "Blue", True),
        ("Final answer: $1,234.50", 1234.5, True),
        ("Final answer: x = \u22123", "-3", True),
        ("Final answer: 3", "-3", False),
        ("Final answer: 12 cm", "12", True),
        ("Final answer: 25%", "25%", True),
        ("Final answer: 12 or 13", "12", False),
        ("Final answer: 120", "12", False),
        ("Final answer: 1/0", "1", False),
        ("Final answer: The Eiffel Tower.", "eiffel tower", True),
        ("Final answer: not red", "red", False),
        ("Final answer: x+1", "x-1", False),
        ("It is red.", "It is red.", True),
        ("Answer: 猫", ["dog", "猫"], True),
        ("", "0", False),
        ("To find the answer, count the cubes. Final answer: B", "B", True),
        ("Final answer: B\nI hope the answer helps.", "B", True),
        (r"\boxed{12 \text{ cm}^2}", "12", True),
        (r"\boxed{30^\circ}", "30", True),
        (r"\boxed{\sqrt{2}}", "2", False),
        (r"\boxed{2\pi}", "2", False),
        (r"\boxed{\frac{x}{2}}", "2", False),
        ("The answer is not 5", "5", False),
    ],
)
def test_a_final_answer_is_matched_as_a_choice_a_number_or_words(text, truth, is_right):
    assert answer_reward(text, truth) == is_right


def boxed(answer):
    return rf"Hence \boxed{{{answer}}}."


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        *((boxed(formula), "8") for formula in ("8k+8", "8t", "z = 8x", "8!", "8^8", "p=2, q=8", "8²", "8½", "3x = 8")),
        *((boxed(f"8 {words}"), "8") for words in (r"\text{ million}", r"\text{ or more}", "or 9", "squared", "pi")),
        *((f"Final answer: {words}", "8") for words in ("at least 8", "8 is wrong", "8. Or maybe 9", "8 / 2", "8-1")),
        (boxed(r"3\frac{1}{2}"), "15.5"),
        (boxed("4³"), "43"),
        (boxed("0 is not it"), "0"),
        (boxed("0.0000003"), "0.0000001"),
        (boxed("2000001"), "2000000"),
        (boxed("7 m"), "7 cm"),
        ("Final answer: 2 green apples", "2 red apples"),
        ("Final answer: 66", "Route 66"),
        (r"\boxed{3} or \boxed{8}", "8"),
        (r"It is \boxed{A}. Or perhaps \boxed{B}", "B"),
        (r"First \boxed{8}. No, it is \boxed{\frac{", "8"),
        ("Answer: (A) and (B)", "A"),
        ("Answer: B. pear C. plum", "B"),
        ("Answer: (C) is wrong", "C"),
        ("Answer: D) maybe A", "D"),
        ("Answer: (a) or b", "A"),
        *((f"Answer: A{more}", "A") for more in (". Hmm, I pick B.", "\nor B", "\n\nWait, it is B.", ") 或 B")),
        *((text, "B") for text in ("<answer>A</answer> or <answer>B</answer>", "Answer: A or Answer: B")),
        *((text, "B") for text in ("I don't think the answer is B", r"Either A or \boxed{B}", "<answer>B")),
        *((text, "8") for text in (r"It is not \boxed{8}", r"\boxed{8} <answer>5</answer>", r"\boxed{8} or 4")),
        *((text, "8") for text in (r"-\boxed{8}", r"\boxed{8}\pi", r"\boxed{1+\boxed{8}}", "<thinking>Answer: 8")),
        *((boxed(words), "8") for words in ("8 xy", "8 theta", "8 tenths", "8 bn", "8以上", "3=8", "3 5", "8_9")),
        *((text, "8") for text in ("It is unlikely to be 8", "8 red and four blue make twelve.", "大于 8")),
        *((f"{earlier}\n#### 9", "8") for earlier in ("The answer is 8.", r"\boxed{8}", "<answer>8</answer>")),
        (boxed("C"), "A, C"),
        (boxed("Type"), "Type A"),
        (boxed("2:30"), "1:15"),
        (boxed("10-20"), "20-30"),
        (boxed("H2O"), "HO2"),
        (boxed("5 mW"), "5 MW"),
        (boxed("n"), "n!"),
        (boxed("g(t)"), "g'(t)"),
        (boxed(r"\frac{1}{3^{50}}"), r"\frac{1}{3^{51}}"),
        (r"<think>It could be \boxed{8}, but", "8"),
        (r"<think>a</think>Wait.<think>Final answer: 8", "8"),
    ],
)
def test_a_formula_a_hedge_or_an_unfinished_thought_earns_nothing(text, truth):
    assert answer_reward(text, truth) == 0


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        (boxed(r"\frac{9}{7}"), r"\frac { 9 } { 7 }"),
        (boxed("40"), r"40^{\circ}"),
        (boxed("40 degrees"), "40°"),
        (boxed("13{,}500"), 13500),
        (boxed(r"\tfrac{\sqrt{5}}{2}"), r"$\frac{\sqrt5}{2}$"),
        (boxed(r"3\frac{1}{2}"), "3.5"),
        (boxed("3½"), "3.5"),
        (boxed("4³"), "64"),
        (boxed("0.001"), "1e-3"),
        (boxed("0.333333"), "1/3"),
        (boxed(r"25\%"), "0.25"),
        (boxed("(x+1)^2"), "x^2+2x+1"),
        (boxed(r"7 \text{ centimeters}"), "7 cm"),
        (r"\boxed{2} and \boxed{-1}", "-1, 2"),
        (r"So \boxed{8}, and I say again \boxed{8}", "8"),
        ("**Final Answer:**\n\\[\n12\n\\]", "12"),
        ("Final answer: The area of $ABC$ is 14.", "14"),
        ("Answer: B. Vitamin D", "B"),
        ("Answer: (D) cannot be determined", "D"),
        ("Answer: C. A small dog", "C"),
        ("Answer: B because it is red", "B"),
        ("答案\uff1aB", "B"),
        (boxed("C and A"), "A, C"),
        (boxed(r"\frac{a}{b}"), "a/b"),
        (boxed(r"2\pi"), "2π"),
        (boxed("3+5=8"), "8"),
        (boxed("12 000"), "12000"),
        *((f"{earlier}\n#### 8", "8") for earlier in ("Each answer is worth 2.", "<answer>8</answer>")),
        ("3 + 5 is 8.\n#### 8", "Twice 4 is 8.\n#### 8"),
        (r"So \boxed{8}. Final answer: The final answer is $8$. I hope it is not wrong.", "8"),
        (boxed("8"), {"ground_truth": {"target": ["8"]}}),
        ("Answer: 5", {"style": "rule", "ground_truth": ["4", "5"]}),
    ],
)
def test_the_way_of_writing_does_not_matter(text, truth):
    assert answer_reward(text, truth) == 1


@pytest.mark.parametrize(
    ("answer", "truth", "is_right"),
    [
        *((chain, "6", False) for chain in ("x=5=6", "4=5=6", "6=5=6", "x = 2+3 = 6", "2x = 3+3 = 6", "2y = 6")),
        *((chain, "6", False) for chain in (r"5 \approx 6", r"x = 5 \to 6", r"5 \ne 6", "x = 5 cm = 6 cm")),
        ("x = 5 = 6", "x = 6", False),
        ("x = 5 = 6, y = 1", "x = 6, y = 1", False),
        ("x = 0.0000002 = 0.0000001", "0.0000001", False),
        ("x = 0.0000002", "x = 0.0000001", False),
        ("y = 2t+1 = 2t+3", "2t+3", False),
        ("2t+1 = 2t+3", "2t+3", False),
        ("x = 5 = 6%", "0.06", False),
        *((chain, "6", True) for chain in ("x = 2+4 = 6", "x = y = 6", r"2 \times 3 = 12/2 = 6", "f(2) = 6")),
        *((chain, "6", True) for chain in (r"c = \sqrt{a^2+b^2} = 6", r"A = \frac{1}{2}b(h+1) = 6", "E = x^2 = 6")),
        *((chain, "6", False) for chain in ("c = a+b = 5 = 6", "x = 5.6 = 6", "x = 5.6 = 6.0", "A = 5 m^2 = 6 m^2")),
        (r"A = \pi r^2 = 4\pi", r"4\pi", True),
        (r"\frac{dy}{dx} = 3x", "3x", True),
        ("P(X=1) = 0.5", "0.5", True),
        (r"P(X \le 1) = 0.4 = 0.5", "0.5", False),
        (r"x = \frac{20}{3} = 6.67", "6.67", True),
        (r"x = \frac{20}{3} = 6.68", "6.68", False),
        (r"x = 2\sqrt{3} = 3.46", "3.46", True),
        ("x = 12/2 = 6", "x = 6", True),
        ("x = 3+3 = 6, y = 1", "x = 6, y = 1", True),
        ("y = 2(t+1) = 2t+2", "2t+2", True),
        ("y - 2t = 1", "y = 2t+1", True),
        ("x^2 + y^2 = 4", "y^2 + x^2 = 4", True),
        ("x/2 = y/3 = z/4", r"\frac{x}{2} = \frac{y}{3} = \frac{z}{4}", True),
        (r"5} = \boxed{6", "6", False),
        (r"12/2} = \boxed{6", "6", True),
    ],
)
def test_every_link_of_a_chain_of_equalities_must_hold(answer, truth, is_right):
    assert answer_reward(boxed(answer), truth) == is_right


@pytest.mark.parametrize(
    ("text", "is_right"),
    [
        *((text, False) for text in ("Step 6", "Step 6.", "**Step 6:**", "6. Count the pears", "See Figure 6.")),
        *((text, False) for text in ("We take the 6 pears and", "I see 6 pears in a", "6 pears and", "Is it 6?")),
        *((text, False) for text in ("There are 6. Let me see", "We start with 6.", "First we count 6 pears.")),
        *((text, False) for text in ("There are 6 pears, so", "There are 6 pears and", "I count 6 pears...", "6 and")),
        *((text, False) for text in ("Answer: we have 6 and then", r"We take $6$ from", "If there are 6")),
        *((text, True) for text in ("6", "6.", "6 pears", "There are 6 pears", "I see 6 pears on the table.")),
        *((text, True) for text in ("It is 6", "The total is $6$", "<answer>I see 6 pears on a table</answer>")),
        *((text, True) for text in ("The image shows 6 pears.", "In the first row there are 6 pears.")),
        *((text, True) for text in ("There are 6 pears in the bowl", "I count 6 pears", "It is about 6%", "Roughly 6")),
        *((text, True) for text in ("In the figure, 6 are ripe.", "Given the plot, it is 6.", "First prize is 6.")),
        *((text, True) for text in ("Answer: Case 6", "<answer>Given the plot, x = 6</answer>", "In 6", "6 in")),
        *((text, False) for text in ("Given 6 pears, we go on.", "Answer: Step 6: count", "First, take 6 pears")),
        ("Let me count. There are 6 pears.", True),
    ],
)
def test_a_number_in_prose_counts_only_as_a_finished_statement(text, is_right):
    assert answer_reward(text, 6) == is_right


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("['Oslo', 'Norway']", ["Oslo", "norway"], ["Sweden", "Oslo Norway"]),
        ("""['5/8' "o'clock" 'it\\'s']""", ["0.625", "o'clock", "it's"], ["5"]),
        ('["C"]', ["C", "(C) a pear"], ["D"]),
        ("[1, 2]", ["[1,2]"], ["1", "2"]),
        ("C. 12 kg", ["C", "(C) 12 kg", "C. 12", "12 kg", "C, because it is heavy"], ["D", "C. 13 kg", "D. 12 kg"]),
        ("(C) a red pear", ["C", "C. A red pear. It is ripe", "red pear"], ["C. a green pear", "C or D"]),
        ("E. coli", ["E. coli", "E coli"], ["E. faecalis", "E", "coli"]),
        ("A. Turing", ["A. Turing"], ["A"]),
        ("So the answer is 3 times 4.\n#### 12", ["12"], ["3"]),
        (r"It is $\boxed 7$, as $3 + 4$ is.", ["7"], ["3"]),
        ("B", ["B. H2S", "B. I", "B. Angle J", "B. J. Watt", "(B) I = 3 A"], ["B. I or J", "B\nI", "B. J is too"]),
        ("A. cat, C. dog", ["A. cat, C. dog"], ["A"]),
        ("<think>So.</think> <answer>The correct answer is D.</answer>", ["D", "The answer is D"], ["A"]),
        (
            "D",
            ["The correct option is (D).", "D. The answer is on the left"],
            ["The answer is not D", "I doubt the answer is D"],
        ),
        ("There are 7 pears.", ["7", "7.0"], ["8", "There are 7 plums."]),
        ("BD", ["BD", "B, D", "D and B"], ["B", "B, C, D"]),
        ("?", ["?"], ["!"]),
    ],
)
def test_a_truth_is_read_in_its_usual_forms(truth, right, wrong):
    assert [answer for answer in (*right, *wrong) if answer_reward(f"<answer>{answer}</answer>", truth)] == right


@pytest.mark.parametrize(
    ("truth", "message"),
    [("<think>It is 8", "no final answer"), ("<answer>8", "no final answer"), ("We add two pears. " * 7, "28 words")],
)
def test_a_truth_that_no_response_would_match_is_refused(truth, message):
    with pytest.raises(BadExample, match=f"the ground truth .*{message}"):
        parse("answer").check({"truth": truth})
    parse("answer").check({"truth": truth + "</think>" + boxed(8)})
    parse("answer").check({"truth": "C. " + "a long option " * 20})
    parse("answer").check({"truth": truth + r"</think> So it is $\boxed 8$."})


@pytest.mark.parametrize("truth", [["B", "D"], "['B', 'D']"])
def test_a_list_of_option_letters_is_refused_as_ambiguous(truth):
    with pytest.raises(BadExample, match="write B, D as one text"):
        parse("answer").check({"truth": truth})
    parse("answer").check({"truth": ["B", "B"]})


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (
            {"truth": "70°", "choices": ["20°", "70°", "110°"]},
            ["B", "Answer: B", "(B) 70°", "70°", boxed(r"70^\circ"), "The angle is 70°."],
            ["A", "(A) 70°", "(B) 20°", "B or C", "A. It is 70°"],
        ),
        ({"truth": "5", "options": "['4', '6', '5']"}, ["C", "5"], ["A", "6"]),
        ({"truth": "5", "options": [4, 5]}, ["B", "5"], ["A"]),
        ({"truth": "5", "options": ["5", "5"]}, ["5"], ["A", "B"]),
        ({"truth": "A", "options": ["B", "A"]}, ["A"], ["B"]),
        ({"truth": "B. 5", "options": ["A. 4", "B. 5"]}, ["B", "5", "(B) 5"], ["A"]),
        ({"truth": "A and B", "options": ["one", "two", "A and B"]}, ["C", "(C) A and B", "A and B"], ["A"]),
        ({"truth": "E. coli", "choices": ["yeast", "E. coli"]}, ["B", "E. coli", "B. E. coli"], ["E", "coli"]),
        ({"truth": "E. coli", "question": "Which? C. yeast D. E. coli"}, ["E. coli"], ["E"]),
        ({"truth": "B. Oslo", "choices": ["Bern", "Oslo"]}, ["B", "Oslo"], ["A"]),
        ({"truth": "B. Oslo", "prompt": [{"content": "Where?\n(A) Bern\n(B) Oslo"}]}, ["B", "Oslo"], ["A"]),
    ],
)
def test_an_example_shows_which_option_its_truth_is(row, right, wrong):
    assert [text for text in (*right, *wrong) if rewarded(parse("answer"), text, row).reward] == right


@pytest.mark.parametrize(
    ("answer", "truth", "is_right"),
    [
        *((f"G{more}", "G", False) for more in (". Or perhaps J.", ". 7\nI. 9", ") or I", ". No, I pick I", ") or j")),
        *((f"G{more}", "G", True) for more in (". I think so", ". I'm sure", ". I and II", ". World War I", ". 40 J")),
        ("G. I only", "G", True),
        ("I. I am sure", "I", True),
        ("I think it is B", "I", False),
        ("M. Or maybe N", "M", False),
        ("J and I", "I, J", True),
        ("J", "I, J", False),
    ],
)
def test_options_run_past_h_and_the_pronoun_is_none_of_them(answer, truth, is_right):
    assert answer_reward(f"<answer>{answer}</answer>", truth) == is_right


@pytest.mark.parametrize(("name", "truth"), [("answer", "[0, 0, 5, 5]"), ("iou", [0, 0, 5, 5]), ("format", None)])
def test_no_built_in_reward_pays_a_response_that_is_unfinished(name, truth):
    def reward(text, **how):
        return rewarded(parse(name), text, {"truth": truth}, **how).reward

    whole = "<answer>[0, 0, 5, 5]</answer>"
    assert reward(whole) == reward(f"</think>{whole}", opening="<think>\n") == 1
    assert reward(whole, is_cut_off=True) == reward(whole, opening="<think>\n") == reward(whole[:-3]) == 0


@pytest.mark.parametrize("pattern", [r"<think>\n.+\n</think>\s*<answer>.+</answer>", r"[^<]+</think>\s*<answer>8.*"])
def test_a_format_pattern_may_include_the_opening_that_the_template_wrote(pattern):
    rewards = rewards_of("format", format_pattern=pattern)
    texts = "Add.\n</think>\n<answer>8</answer>", "<answer>8</answer>"
    assert [rewarded(rewards, text, {}, "", opening="<think>\n").reward for text in texts] == [1, 0]


def test_a_worker_outlives_slurms_signal_and_is_replaced_if_it_is_killed():
    assert answer_reward(boxed("1+1"), "2") == 1
    worker = formulas._workers._idle[-1]
    worker.terminate()
    assert answer_reward(boxed("1+2"), "3") == 1 and worker.poll() is None
    worker.kill()
    worker.wait()
    assert answer_reward(boxed("1+3"), "4") == 1


def test_an_answer_that_takes_too_long_earns_nothing_in_any_thread(monkeypatch):
    assert answer_reward(boxed("1+1"), "2") == 1
    monkeypatch.setattr(formulas, "CPU_SECONDS", 0.5)
    began = time.monotonic()
    with pytest.warns(UserWarning, match="earns 0, because comparing it took"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(answer_reward, boxed("9^{9^{9^9}} + 1"), "2").result() == 0
    assert time.monotonic() - began < 30
    monkeypatch.undo()
    assert answer_reward(boxed("1+1"), "2") == 1


@pytest.mark.parametrize("form", ["{}", r"\text{{{}}}", r"\variable{{{}}}", r"x_{{{}}}", r"\operatorname{{{}}}(1)"])
def test_an_answer_is_never_run_as_code(form, tmp_path):
    code = form.format(f"open('{tmp_path}/ran','w')")
    assert answer_reward(boxed(code), "x+1") == 0
    assert not formulas.equal(code, "x+1")  # past our own reading, which takes it for prose
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "truth", "expected"),
    [
        ("<|box_start|>(0,0),(10,10)<|box_end|>", [5, 0, 15, 10], 50 / 150),
        ('[{"bbox_2d": [0, 0, 10, 10], "label": "cup"}]', "(0,0),(10,10)", 1),
        ("[0, 0, 10, 10] [0, 0, 10, 10] [20, 20, 30, 30]", [0, 0, 10, 10], 1 / 3),
        ("[20, 20, 30, 30], [0, 0, 10, 5]", {"ground_truth": [[0, 0, 10, 10], [20, 20, 30, 30]]}, 0.75),
        ("[10, 10, 0, 0]", [0, 0, 10, 10], 0),
        ("<think>[0, 0, 10, 10]", [0, 0, 10, 10], 0),
        ("[0, 0, 10, 10]", "<think>[5, 5, 9, 9]</think><answer>[0, 0, 10, 10]</answer>", 1),
        ("[0, 0, 10, 10]", {"bbox": [0, 0, 10, 10], "size": [0, 0, 640, 480]}, 1),
        ("nowhere", [0.1, 0.1, 0.2, 0.2], 0),
    ],
)
def test_boxes_earn_their_overlap(text, truth, expected):
    assert iou_reward(text, truth) == pytest.approx(expected)


@pytest.mark.parametrize("value", [{"ground_truth": "8"}, '{"ground_truth": "8"}'])
def test_a_truth_may_be_nested_and_any_other_object_is_refused(value):
    rewards = rewards_of("answer", answer_column="model.ground_truth")
    rewards.check({"model": value})
    assert rewarded(rewards, boxed(8), {"model": value}, "").reward == 1
    with pytest.raises(BadExample, match=r"a ground truth must be a text.*--answer-column"):
        parse("answer").check({"truth": {"value": 8}})


def brevity(text, example):
    return example["limit"] / len(text)


def parse(*specs):
    return rewards_of(*specs, answer_column="truth")


def test_rewards_combine_by_weight():
    rewards, example = (
        parse("answer", "format=0.25", "tests.rollout.test_rewards:brevity=-2"),
        {"truth": "7", "limit": 15},
    )
    assert rewarded(rewards, "Final answer: 7", example, "").reward == 1 + 0.25 - 2
    assert list(rewarded(rewards, "7", example, "").rewards.values()) == [1, 0, 15]
    with pytest.raises(UserError, match=r"a\.jsonl:3: the reward .*brevity failed: ZeroDivisionError"):
        rewarded(rewards, "", example, "a.jsonl:3")


@pytest.mark.parametrize(
    ("spec", "message"),
    [("accuracy", "no reward accuracy"), ("no.such:f", "cannot be imported"), ("answer=x", "NAME=WEIGHT")],
)
def test_a_reward_that_is_not_there_is_refused(spec, message):
    with pytest.raises(UserError, match=message):
        parse(spec)
