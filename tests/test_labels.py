import pytest

from chexds.data.labels import read_labels
from chexds.errors import ChexdsError

CLEAN = "image,patient,Mass,Edema,sex\na.png,1,1,0,0\nb.png,2,0,1,1\nc.png,2,0,0,1\n"
NIH = "Image Index,Finding Labels,Patient ID\n"


@pytest.fixture
def read(tmp_path):
    def read(text, classes=None):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_labels(tmp_path / "labels.csv", classes)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n\n"),
        "Exported labels,,,,\n\n" + CLEAN,
        CLEAN + "a.png,1,1,0,0\n",
        ",Image,Patient ID,Mass,Edema,Sex\n0,c.png,2,no,FALSE,1\n1,b.png,2,0.0,1.0,1\n2,a.png,1,Yes,0,0",
        "image;patient;Mass;Edema;sex\na.png;1;1E+00;0,00;0\nb.png;2;0E+00;1,00;1\nc.png;2;0E+00;0,00;1\n",
        "image,patient,Mass,Edema,sex\na.png,1,Y,F,0\nb.png,2,N,T,1\nc.png,2,N,F,1\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    labels = read(text)
    assert (labels.images, labels.patients) == (["a.png", "b.png", "c.png"], ["1", "2", "2"])
    assert (labels.classes, labels.targets.tolist()) == (["Mass", "Edema"], [[1, 0], [0, 1], [0, 0]])
    assert labels.details == {"sex": ["0", "1", "1"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NIH + "a.png,Efusion|Mass,1\nb.png,Cough,2", r'(?s)row 2: finding "Efusion".*"Effusion"\?.*row 3.*"Cough"'),
        ("Image Index,Finding Labels,Patient ID,Mass\na,Mass,1,1.0\nb,Edema,2,1.0", "read:\n  row 3: Mass contradicts"),
        (NIH + "a.png,,1", "row 2: no label"),
        (NIH + "a.png,Mass|No Finding,1", "row 2: .* both"),
        (CLEAN.replace("b.png,2,0", "b.png,2,2"), 'row 3: Mass is "2"'),
        (CLEAN.replace("b.png,2,0", "b.png,2,0.5"), 'row 3: Mass is "0.5"'),
        (CLEAN.replace("b.png,2,0", "b.png,2,"), 'row 3: Mass is ""'),
        ("image,patient,Mass,Edema\na,1,1,-1\nb,2,0,-1\n", 'row 2: Edema is "-1"'),
        (CLEAN.replace("b.png,2", "b.png,"), "row 3: no patient"),
        (CLEAN + "A.jpg,1,0,0,0\n", "A.jpg: row 2 and row 5"),
        (CLEAN + "d.png,3", "row 5: 2 cells"),
        (CLEAN.replace("Edema", "mass"), "a column twice"),
        (CLEAN.replace("patient", "who"), 'no column named "patient"'),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (NIH, "no rows"),
        ("", "no header"),
    ],
)
def test_a_fault_is_named_with_its_row(read, text, message):
    with pytest.raises(ChexdsError, match=message):
        read(text)


def test_named_classes_let_other_columns_ride_along(read):
    labels = read(CLEAN, ["edema"])
    assert (labels.classes, labels.details["Mass"]) == (["Edema"], ["1", "0", "0"])


def test_the_full_nih_file_has_its_published_counts(real_data):
    labels = read_labels(real_data / "nih-metadata/Data_Entry_2017_v2020.csv.gz")
    counts = dict(zip(labels.classes, labels.targets.sum(axis=0), strict=True))
    assert (len(labels.images), len(set(labels.patients))) == (112_120, 30_805)
    assert (counts["No Finding"], counts["Infiltration"], counts["Hernia"]) == (60_361, 19_894, 227)


@pytest.mark.parametrize(("name", "age", "cases"), [("Data_Entry_2017_head", "58", 1), ("sample_labels_head", "60", 4)])
def test_the_2017_and_kaggle_editions_are_read(real_data, name, age, cases):
    labels = read_labels(real_data / f"nih-metadata/{name}.csv")
    assert set(labels.details) == {"follow_up", "age", "sex", "view"}
    assert (labels.details["age"][0], labels.targets[0].sum()) == (age, cases)
