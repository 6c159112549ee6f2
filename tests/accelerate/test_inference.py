import threading

import pytest
import torch

import lowkey
from lowkey.accelerate.inference import map_batches


@pytest.fixture
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_many_batches_get_a_core_each_and_other_threads_keep_theirs(two_cores):
    results = map_batches(lambda batch: (batch, torch.get_num_threads()), range(20), 20)
    assert next(results) == (0, 1)
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert elsewhere == [2] and torch.get_num_threads() == 2
    assert list(results) == [(batch, 1) for batch in range(1, 20)]


def test_a_few_batches_share_all_the_cores(two_cores):
    assert list(map_batches(lambda _: torch.get_num_threads(), range(3), 3)) == [2, 2, 2]


def test_many_images_get_the_answers_of_a_few(two_cores, shapes, tmp_path):
    classifier = lowkey.train(shapes, out=tmp_path, model="quicknet2", epochs=2, device="cpu")
    images = shapes["test"][0]
    with torch.autocast("cpu"):  # the caller's, which other threads would not see
        few = classifier.predict(images)
    inputs = [*images, b"no picture"] * 20
    answers = list(classifier.predict_each(inputs))
    assert [isinstance(answer, str) for answer in answers] == ([False] * 30 + [True]) * 20
    many = torch.stack([answer.probabilities for answer in answers if not isinstance(answer, str)])
    torch.testing.assert_close(many, few.repeat(20, 1), atol=1e-4, rtol=0)
