"""Time each part of training that a library also offers against that library, on the shapes that the models use."""

import timeit

import torch
from measuring import print_header, print_row
from pytorch_optimizer import SOAP
from torch import nn

from ehrsatz.models.autoregressive.network import _Dropout
from ehrsatz.training import layers
from ehrsatz.training.soap import Soap


def compare_speed(name, library_name, own_function, library_function, call_count):
    seconds = [[timeit.timeit(run, number=call_count) for run in (own_function, library_function)] for _ in range(5)]
    own_seconds, library_seconds = map(min, zip(*seconds, strict=True))
    print_row(name, library_name, f"{library_seconds / own_seconds:.1f}")


def run_autocast(function, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return function(inputs).float()


def compare_dropout():
    own, values = _Dropout(0.1), torch.randn(1200, 400, dtype=torch.bfloat16)
    compare_speed(
        "Dropout", "`nn.functional.dropout`", lambda: own(values, 0.5), lambda: nn.functional.dropout(values, 0.1), 50
    )


def compare_bfloat16():
    """The row count varies, as it does between batches of sequences."""
    own, library = layers.Linear(128, 384), nn.Linear(128, 384)
    rows = torch.randn(4000, 128, requires_grad=True)

    def run_batch(forward):
        forward(rows[: int(torch.randint(1000, 4000, ()))]).square().sum().backward()

    compare_speed(
        "bfloat16 products",
        "`torch.autocast`",
        lambda: run_batch(own),
        lambda: run_batch(lambda inputs: run_autocast(library, inputs)),
        100,
    )


def compare_soap():
    def make_parameters():
        parameters = [nn.Parameter(torch.randn(shape)) for shape in ((128, 400), (128, 128), (128, 128), (720, 128))]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return parameters

    own = Soap([{"params": make_parameters()}], 1e-3, (0.95, 0.98), 0.1)
    library = SOAP(make_parameters(), precondition_frequency=40, max_precondition_dim=1024)
    compare_speed("SOAP", "pytorch-optimizer", own.step, library.step, 40)


def main():
    torch.set_num_threads(1)
    print_header("Part", "Against", "Times faster")
    for compare in (compare_dropout, compare_bfloat16, compare_soap):
        compare()


if __name__ == "__main__":
    main()
