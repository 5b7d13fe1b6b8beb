"""Tables as people save them give the clean table's values, or a message that names the place."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsim as js

CLEAN = "time_min,replicate,rna\n0,1,3\n7.5,1,1200\n7.5,2,9\n30,1,\n30,1,12\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, text, **options):
    path = tmp_path / "cells.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return js.Snapshots(path, "time_min", {"M": "rna"}, where={"replicate": 1}, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        "sep=;\n" + GERMAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",\n", ",NA\n").replace(",", "   "),
        CLEAN.replace("1200", '"1,200"'),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n"),
        'smFISH of "DUSP1", rna, 2024\n\n' + CLEAN,
        CLEAN.replace("time_min,replicate,rna", " Time (min) , REPLICATE,RNA "),
        CLEAN.replace(",12\n", ",12.0\n").replace(",1,", ",1.0,").replace("1200", "1.2e3"),
        CLEAN.replace("\n", ",\n").replace("7.5,2", "# one more\ntime_min,replicate,rna,\n7.5,2"),
    ],
)
def test_spellings_of_one_table(tmp_path, text):
    cells = read(tmp_path, text)
    assert cells.times.tolist() == [0, 7.5, 30]
    assert cells.values.tolist() == [[3], [1200], [12]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200", "-4"), r"row 3, column 'rna': '-4' is not a count"),
        ("Title\n\n" + CLEAN.replace("1200", "2.5"), r"row 5, column 'rna': '2.5' is not a count"),
        (CLEAN.replace("1200", "many"), r"row 3, column 'rna': 'many' is not a finite number"),
        (CLEAN.replace("1200", "inf"), r"row 3, column 'rna'"),
        (CLEAN.replace("1200", "1,200"), r"row 3 has 4 cells"),
        (CLEAN.replace("1200", '"1200'), r"row 3: a quote"),
        (GERMAN.replace("7,5", "7").replace("1200", "1.000"), r"row 3.*decimal="),
        (CLEAN.replace("7.5,1", ",1"), r"row 3, column 'time_min': '' is missing"),
        (CLEAN.replace("7.5,1", "7.5,"), r"row 3, column 'replicate'"),
        (CLEAN.replace("rna", "mrna"), r"no column 'rna'. Did you mean 'mrna'"),
        (CLEAN.replace("rna", "rna,rna"), r"2 columns named 'rna'"),
        (CLEAN.replace(",1,", ",3,"), r"has 1 in the column 'replicate'. The choices are: 3, 2"),
        ("time_min,replicate,rna\n", "no measurement in the column 'rna'"),
        ("", "is empty"),
        (CLEAN.encode("utf-16"), "encoding="),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(js.ModelError, match=message):
        read(tmp_path, text)


def test_options_settle_what_a_file_does_not(tmp_path):
    text = GERMAN.replace("7,5", "7").replace("1200", "1.000")
    assert read(tmp_path, text, decimal=",").values[1] == 1000
    assert read(tmp_path, text, decimal=".").values[1] == 1
    assert len(read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16")) == 3


def test_data_frames():
    frame = pd.DataFrame(
        {"Day": [1, 2, 3], "ill": pd.array([3, None, 8]), "arm": pd.Categorical(["a", "a", "B"])}
    )
    course = js.TimeCourse(frame.set_index("Day"), "day", {"I": "ill"}, where={"arm": ["a", "b"]})
    assert (course.times.tolist(), course.values.tolist()) == ([1, 3], [[3], [8]])
    with pytest.raises(js.ModelError, match=r"row 2, column 'ill': -8 is not a count"):
        js.TimeCourse(frame.assign(ill=[3, 1, -8]), "Day", {"I": "ill"}, js.Poisson())
    with pytest.raises(js.ModelError, match="give a date as the time since the start"):
        js.TimeCourse(frame.assign(Day=pd.date_range("1978", periods=3)), "Day", {"I": "ill"})


@settings(max_examples=25)
@given(
    st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), ("|", ".")]),
)
def test_what_pandas_writes_is_read_back(tmp_path_factory, signal, marks):
    path = tmp_path_factory.mktemp("tables") / "signal.csv"
    frame = pd.DataFrame({"t": np.arange(len(signal)) + 0.5, "y": signal})
    frame.to_csv(path, sep=marks[0], decimal=marks[1])
    assert js.TimeCourse(path, "t", {"X": "y"}, js.Normal(1)).values[:, 0].tolist() == signal


@pytest.mark.parametrize("text", ["# t X\n1 5\n2 7\n", '"t" "X"\n"1" 1 5\n"2" 2 7\n'])
def test_the_layouts_of_numpy_and_r(tmp_path, text):
    (path := tmp_path / "cells.txt").write_text(text)
    cells = js.Snapshots(path, "t", "X")
    assert (cells.times.tolist(), cells.values.ravel().tolist()) == ([1, 2], [5, 7])


def test_labels_that_differ_only_in_case_are_never_merged_unasked(tmp_path):
    table = pd.DataFrame({"t": [1, 2, 3], "X": [5, 6, 7], "type": ["AA", "Aa", "b"]})
    with pytest.raises(js.ModelError, match="'AA', 'Aa'"):
        js.Snapshots(table, "t", "X", where={"type": "AA"})
    with pytest.raises(js.ModelError, match="'AA', 'Aa'"):
        js.TimeCourse(table, "t", "X", replicates="type")
    assert len(js.Snapshots(table, "t", "X", where={"type": ["AA", "Aa"]})) == 2
    table.assign(ok=[True, False, True]).to_csv(path := tmp_path / "cells.csv")
    assert len(js.Snapshots(path, "t", "X", where={"ok": True, "type": "B"})) == 1


@pytest.mark.parametrize("word", ["None", "-"])
def test_a_condition_may_be_named_as_a_gap_is(tmp_path, word):
    (path := tmp_path / "cells.csv").write_text(f"M,drug\n3,{word}\n4,dex\n5,\n6,NA\n")
    assert js.Snapshots(path, columns="M", where={"drug": word}).values.ravel().tolist() == [3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cell,M\n1,3\n#2,500\n3,4\n", "row 3 starts with '#'"),
        ("cell,M\n1,3\n2,5\n,\nTotal:,8\n", "row 5, column 'M': '8' is the 'Total:' of"),
        ("n,Label,M\n1,,3\n2,,5\n3,Mean,4\n4,Max,5\n", "row 4, .* the 'Mean' of"),
        ("M+,M-\n3,40\n", "no column 'M'"),
        ("M\tarea\n1.000\t0,5\n987\t12,25\n", "can be read two ways"),
    ],
)
def test_rows_and_columns_that_may_be_no_data(tmp_path, text, words):
    (path := tmp_path / "cells.csv").write_text(text)
    with pytest.raises(js.ModelError, match=words):
        js.Snapshots(path, columns="M")


@pytest.mark.parametrize("ids", ["#1 #2 #3", "#1 #2 control", "mean mean mean", "a b average"])
def test_ids_that_only_resemble_comments_or_summaries(tmp_path, ids):
    rows = "{},3\n{},5\n{},9\n".format(*ids.split())
    (path := tmp_path / "cells.csv").write_text("id,M (-)\n" + rows)
    assert len(js.Snapshots(path, columns="M")) == 3
