import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rldata import rewards
from rldata.rewards import BUILT_IN, exact_match, math, multiple_choice

GSM8K = "She sold 617 * 2 = <<617*2=1234>>1,234 clips.\n#### 1,234"


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        (" Cat.\n", "cat", 1),
        ('"New  York."', "new york", 1),
        ("cafe\u0301", "caf\u00e9", 1),
        ("cats", "cat", 0),
        ("cat dog", "cat", 0),
        ("", "cat", 0),
        ("", ".", 0),
        ("The answer is **cat**.", "cat", 1),
        ("**Answer:** cat", "cat", 1),
        ("<think>a dog?</think>\n<answer> cat </answer>", "<answer>cat</answer>", 1),
        ("a dog?</think>cat", "cat", 1),
        ("<think><answer>cat</answer></think>", "cat", 0),
        ("<think>it may be \\boxed{cat}", "cat", 0),
        ("<answer>cat</answer><answer>dog</answer>", "cat", 0),
        ("<answer>cat</answer><answer>cat", "cat", 0),
        ("\\boxed{\\text{cat}}", "cat", 1),
        ("\\boxed{\\{a\\}}", "\\{a\\}", 1),
        ("kitten", ["cat", "kitten"], 1),
        ("kitten", np.array(["cat", "kitten"], dtype=object), 1),
        ("0", 0, 1),
        ("18", 18.0, 1),
        ("18", np.int64(18), 1),
        ("-18", 18, 0),
        ("0.0000001", 1e-7, 1),
        ("false", False, 1),
        ("7", "007", 0),
        ("12", "1,2", 0),
        ("So:\n#### 1234", GSM8K, 1),
        ("617", GSM8K, 0),
    ],
)
def test_exact_match(response, truth, score):
    assert exact_match("any", response, truth) == score


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B", "B"),
        ("b.", "B"),
        ("(C)", "C"),
        ("**A**", "A"),
        ("A. A cat on a mat", "A"),
        ("B. A cat", "B"),
        ("B. Vitamin C", "B"),
        ("D) I don't know", "D"),
        ("<think>A or C</think><answer>B</answer>", "B"),
        ("<answer>\\boxed{\\text{D}}</answer>", "D"),
        ("A dog runs by, so the answer is C.", "C"),
        ("A is wrong. Answer: B, as it is red", "B"),
        ("The answer is A because it is red.", "A"),
        ("The correct answer is:\n\n(B) 12", "B"),
        ("The answer is A. No, the answer is D", "D"),
        ("I would pick B here.", "B"),
        ("It is red.\n\nC", "C"),
        ("The correct option is B", "B"),
        ("The answer is B since it is red", "B"),
        ("I think it is B.", "B"),
        ("<answer>b. cat</answer>", "B"),
        ("a. cat b. dog", None),
        ("I don't think it is B.", None),
        ("The wrong option is B", None),
        ("It is A, or it is B.", None),
        ("I think it is A or B.", None),
        ("A cat sits on the mat.", None),
        ("The answer is a cat.", None),
        ("The answer is not B", None),
        ("Point B lies on the circle.", None),
        ("A.M. is the morning", None),
        ("ABCD", None),
        ("A B C D", None),
        ("A\nB\nC\nD", None),
        ("A, B, C, D", None),
        ("A, B", None),
        ("A. cat B. dog C. cow", None),
        ("A. cat\nB. dog", None),
        ("(A) or (B)", None),
        ("I pick A or B", None),
        ("Option A and option C", None),
        ("The answer is A or B", None),
        ("<answer>A/B</answer>", None),
        ("<think>The answer is B", None),
    ],
)
def test_a_response_wins_for_one_option_at_most(response, letter):
    assert [truth for truth in "ABCDI" if multiple_choice("any", response, truth)] == ([letter] if letter else [])


@pytest.mark.parametrize("truth", ["b", "(B)", "B. a cat", "<answer>B</answer>", ["A", "B"]])
def test_options_as_published(truth):
    assert [multiple_choice("any", response, truth) for response in "BC"] == [1, 0]


@pytest.mark.parametrize("truth", [1, "cat", "AC"])
def test_a_truth_that_is_no_letter_is_an_error(truth):
    with pytest.raises(ValueError, match="not an option's letter"):
        multiple_choice("any", "B", truth)


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("So \\boxed{1234}.", GSM8K, 1),
        ("She makes $1,234 in all.", GSM8K, 1),
        ("\\boxed{\\$1,234}", GSM8K, 1),
        ("\\boxed{1{,}234}", GSM8K, 1),
        ("\\boxed{234}", GSM8K, 0),
        ("\\boxed{617}", GSM8K, 0),
        ("\\boxed{18 \\text{ dollars}}", 18, 1),
        ("<answer>18 dollars</answer>", 18, 1),
        ("The answer is $18.", 18, 1),
        ("#### Step 1\nWe add 9 and 9 to get 18", 18, 1),
        ("\\boxed{2\\sqrt{221}}", "2 \\sqrt { 221 }", 1),
        ("\\boxed{2}", "2 \\sqrt { 221 }", 0),
        ("<answer>2\\sqrt{221}</answer>", "2", 0),
        ("The answer is \\sqrt{884}.", "2 \\sqrt { 221 }", 1),
        ("Thus the side is $\\frac{52}{6}$ long.", "\\frac { 26 } { 3 }", 1),
        ("<answer>0.5</answer>", "$\\frac{1}{2}$", 1),
        ("\\boxed{x = 48}", "48", 1),
        ("\\boxed{48^\\circ}", 48, 1),
        ("\\boxed{1+x}", "x + 1", 1),
        ("\\boxed{4.0}", [3, 4], 1),
        ("<answer>Yes.</answer>", "yes", 1),
        ("The final answer is\n$$\n18\n$$", 18, 1),
        ("The final answer is:\n\\[\n\\frac{36}{2}\n\\]", 18, 1),
        ("The answer is 18, not 17.", 18, 1),
        ("The answer is 18, not 17.", 17, 0),
        ("The answer is not 18", 18, 0),
        ("It can't be $18$", 18, 0),
        ("<answer>17 maybe 18</answer>", 18, 0),
        ("The answer is either 17 or 18.", 18, 0),
        ("\\boxed{3, 4}", 4, 0),
        ("<answer>3 or 4</answer>", 4, 0),
        ("\\boxed{4} \\boxed{3}", 4, 0),
        ("<think>\\boxed{4}</think> I give up", 4, 0),
        ("\\boxed{4", 4, 0),
        ("\\boxed{}", 0, 0),
        ("\\boxed{\ud800\n\x00}", 4, 0),
    ],
)
def test_math(response, truth, score):
    assert math("any", response, truth) == score


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("truth", [None, "", " ", [], [None], float("nan"), "<answer></answer>", {"value": "A"}])
def test_a_missing_truth_is_an_error_even_for_an_empty_response(name, truth):
    with pytest.raises(ValueError, match="ground truth"):
        BUILT_IN[name]("any", "", truth)


def test_threads_get_their_own_verdicts_and_an_endless_answer_scores_zero(monkeypatch, caplog):
    monkeypatch.setattr(rewards, "MATH_CPU_SECONDS", 1.0)
    cases = [(f"\\boxed{{\\frac{{{2 * n}}}{{2}}}}", n + n % 2) for n in range(12)]
    cases[5] = ("\\boxed{9^{9^{9^{9}}} + 1}", 5)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda case: math("any", *case), cases)) == [1, 0] * 6
    assert any("9^{9" in message and "took too long" in message for message in caplog.messages)


def test_a_forked_process_does_not_share_the_checker():
    assert math("any", "2/2", 1) == 1
    with rewards._checker.lock:
        if (child := os.fork()) == 0:
            os._exit(int(rewards._checker.lock.locked() or rewards._checker.process is not None))
    assert os.waitpid(child, 0)[1] == 0
    assert math("any", "4/2", 2) == 1


def test_a_broken_math_verify_is_an_error_and_not_a_zero(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('broken')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.util.spec_from_file_location("custom_module", rewards.__file__)  # as verl loads it
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with pytest.raises(RuntimeError, match="ended with status 1"):
        module.math(data_source="any", solution_str="2/2", ground_truth="1", extra_info=None)


def test_it_imports_without_torch():
    code = "import sys, rldata.rewards; sys.exit('torch' in sys.modules or 'sympy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_published_answers_score_one_and_their_neighbours_zero(shared):
    for line in (shared / "data/gsm8k/test.jsonl").read_text().splitlines()[:60]:
        solution = json.loads(line)["answer"]
        value = int(solution.split("#### ")[1].replace(",", ""))
        assert [math("gsm8k", f"\\boxed{{{2 * (value + off)}/2}}", solution) for off in (0, 1)] == [1, 0]
    for path in shared.glob("data/geometry3k/*/data.json"):
        item = json.loads(path.read_text())
        truth = item["choices"]["ABCD".index(item["answer"])]
        scores = [math("geo3k", f"\\boxed{{{choice.replace(' ', '')}}}", truth) for choice in item["choices"]]
        assert scores == [letter == item["answer"] for letter in "ABCD"]
