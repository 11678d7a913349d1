"""Text, rows of features and numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ignite_tb_ext._checks import optional_function
from ignite_tb_ext._torch.nested import leaves, map_leaves
from ignite_tb_ext.views.view import View, first_part, names_of, numbers_in


class Text(View):
    """Strings as they are, and token ids decoded. A prediction may be `(length, vocabulary)`.

    A prediction is shown at all its positions, also at those whose target is ignored. Under a model
    that shifts its labels itself, it is one token ahead of the target.

    Args:
        decode: `list of ids -> str`, such as a tokenizer's `decode`; it may also give a list of
            tokens. Negative ids, which mark what the loss ignores, are left out.

    Examples:
        >>> views.Text(lambda ids: bytes(ids).decode()).show(torch.tensor([104, 105, -100]))
        'hi'
    """

    def __init__(self, decode: Callable[[list[int]], str | list[str]] | None = None) -> None:
        self.decode = optional_function("decode", decode, "tokenizer.decode")

    def show(self, value: Any) -> str:
        value = first_part(value, "input_ids", "text")
        if isinstance(value, str | bytes):
            return value if isinstance(value, str) else value.decode(errors="replace")
        if isinstance(value, list) and all(isinstance(token, str) for token in value):
            return " ".join(value)
        ids = numbers_in(value, self)
        if ids.is_floating_point() or ids.squeeze().ndim > 1:
            raise ValueError(
                "views.Text shows strings, or whole numbers of shape [length], but a sample is "
                f"{ids.dtype} of shape {list(ids.shape)}. Choose another view"
            )
        known = [token for token in ids.reshape(-1).tolist() if token >= 0]
        decoded = known if self.decode is None else self.decode(known)
        return " ".join(map(str, decoded)) if isinstance(decoded, list) else str(decoded)

    def show_prediction(self, value: Any) -> str:
        return self.show(_likeliest(value))

    def __repr__(self) -> str:
        return "views.Text()"

    def compact_prediction(self, prediction: Any) -> Any:
        is_overridden = type(self).show_prediction is not Text.show_prediction
        return prediction if is_overridden else _likeliest(prediction)


class Tabular(View):
    """One column for each feature.

    A sample is a vector, several of them such as `(categorical, continuous)`, or a row of a
    DataFrame or of a dict of columns.

    Args:
        columns: The features' names, in order. Of a DataFrame or a dict, the columns to show; by
            default all.

    Notes:
        - `Tabular` picks a DataFrame's columns by name, or renames them in order if all the names
          are new.

    Examples:
        >>> views.Tabular(["rooms", "area"]).show((torch.tensor([3]), torch.tensor([72.5])))
        {'rooms': 3, 'area': 72.5}
    """

    def __init__(self, columns: Iterable[Any] | None = None) -> None:
        self.columns = None if columns is None else _distinct("columns", columns)

    def show(self, value: Any) -> dict[str, Any]:
        if hasattr(value, "items"):  # a pandas Series is no Mapping
            named = {str(name): item for name, item in value.items()}
            if self.columns is None or set(self.columns) <= set(named):
                return _spread({name: named[name] for name in self.columns or named})
            # Names go by position to vectors, or if all are new. Else one is misspelled.
            if set(self.columns) & set(named) and len(_flat(named)) == len(named):
                missing = [name for name in self.columns if name not in named]
                raise ValueError(
                    f"views.Tabular has the column names {missing}, but a sample has only "
                    f"{list(named)}. Pass names from among those"
                )
            value = named
        features = _flat(value)
        columns = self.columns or [f"x{index}" for index in range(len(features))]
        if len(features) != len(columns):
            raise ValueError(
                f"views.Tabular has {len(columns)} column names, so it needs shape "
                f"[{len(columns)}], but a sample has shape [{len(features)}]. Pass one name for "
                "each feature"
            )
        return dict(zip(columns, features, strict=True))

    def __repr__(self) -> str:
        return f"views.Tabular({self.columns})"


class Number(View):
    """One number for each sample, or a list of several.

    Args:
        names: For several numbers: gives each its own columns, `target_<name>` and
            `prediction_<name>`.

    Examples:
        >>> views.Number().show(torch.tensor([2.5])), views.Number().show(torch.tensor([1, 2]))
        (2.5, [1, 2])
    """

    def __init__(self, names: Iterable[Any] | None = None) -> None:
        self.names = None if names is None else _distinct("names", names)

    def show(self, value: Any) -> Any:
        tensor = numbers_in(value, self)
        values = tensor.reshape(-1).tolist()
        if self.names is None:
            return values[0] if len(values) == 1 else values
        if len(values) != len(self.names):
            raise ValueError(
                f"views.Number has {len(self.names)} names, so it needs shape [{len(self.names)}], "
                f"but a sample has shape {list(tensor.shape)}. Pass one name for each number"
            )
        return dict(zip(self.names, values, strict=True))

    def __repr__(self) -> str:
        return f"views.Number({self.names or ''})"

    def fitted_to(self, values: Sequence[Any], predictions: Sequence[Any]) -> View:
        for pair in zip(values, predictions, strict=False):
            target, prediction = (numbers_in(value, self) for value in pair)
            if target.numel() != prediction.numel():
                raise ValueError(
                    f"views.Number has a target of shape {list(target.shape)}, but a prediction "
                    f"of shape {list(prediction.shape)}. For classes, use views.Label"
                )
        return self


def _likeliest(prediction: Any) -> Any:
    prediction = first_part(prediction, "logits")
    is_scores = isinstance(prediction, Tensor) and prediction.is_floating_point()
    return prediction.argmax(-1) if is_scores and prediction.ndim in (1, 2) else prediction


def _spread(named: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor of several features gets a column for each: `<name>[0]`, `<name>[1]` and so on."""
    features: dict[str, Any] = {}
    for name, value in named.items():
        if not isinstance(value, Tensor):
            features[name] = value
        elif value.numel() == 1:
            features[name] = value.item()
        else:
            features |= {f"{name}[{at}]": item for at, item in enumerate(_flat(value))}
    return features


def _distinct(argument: str, given: Iterable[Any]) -> list[str]:
    names = names_of(argument, given)
    if len(set(names)) != len(names):
        raise ValueError(f"{argument} must all differ, got {names}. Rename those that repeat.")
    return names


def _flat(value: Any) -> list[Any]:
    listed = map_leaves(value, lambda leaf, _: leaf.tolist() if hasattr(leaf, "tolist") else leaf)
    return [feature for _, feature in leaves(listed)]
