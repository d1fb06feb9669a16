"""Reads each dashboard into Grafana's own model, and fails on a key or a value that the model does not have."""

import enum
import json
import pathlib
import typing
import unittest

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

# The model leaves these to each data source's own annotation editor.
PROMETHEUS_ANNOTATION_KEYS = {"expr", "step", "titleFormat"}


def dropped(given: object, kept: object, path: str) -> list[str]:
    if isinstance(given, dict) and isinstance(kept, dict):
        keys = set(given) - (PROMETHEUS_ANNOTATION_KEYS if path.startswith(".annotations.list") else set())
        return [fault for key in keys for fault in dropped(given[key], kept.get(key), f"{path}.{key}")]
    if isinstance(given, list) and isinstance(kept, list):
        return [fault for pair in zip(given, kept, strict=True) for fault in dropped(pair[0], pair[1], path)]
    return [] if given == kept else [path]


def check_choices(model: object) -> None:
    """The model's reader does not check enumerations itself."""
    if isinstance(model, list):
        for item in model:
            check_choices(item)
    elif type(model).__module__.startswith("grafana") and not isinstance(model, enum.Enum):
        for name, hint in typing.get_type_hints(type(model)).items():
            value = getattr(model, name)
            for kind in (hint, *typing.get_args(hint)):
                if isinstance(kind, enum.EnumType) and value is not None:
                    kind(value)
            check_choices(value)


def faults(dashboard: dict[str, typing.Any]) -> list[str]:
    model = Dashboard.from_json(dashboard)
    check_choices(model)
    return dropped(dashboard, json.loads(JSONEncoder().encode(model)), "")


class GrafanaModel(unittest.TestCase):
    def setUp(self) -> None:
        register_default_plugins()
        files = sorted(pathlib.Path(__file__).parent.glob("grafana/*.json"))
        self.dashboards = [json.loads(file.read_text()) for file in files]

    def test_every_dashboard_fits(self) -> None:
        self.assertEqual([faults(dashboard) for dashboard in self.dashboards], [[]] * 6)

    def test_a_wrong_key_or_choice_is_found(self) -> None:
        dashboard = self.dashboards[0]
        dashboard["panels"][0]["targets"][0]["legend"] = "x"
        self.assertEqual(faults(dashboard), [".panels.targets.legend"])
        dashboard["links"][0]["type"] = "x"
        self.assertRaises(ValueError, faults, dashboard)


if __name__ == "__main__":
    unittest.main()
