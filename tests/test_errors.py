import pytest

from autorisk import InputError
from autorisk.config import load_config


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://analyst:hunter2@warehouse/bank",
        "postgresql://analyst:p@ss/hunter2@warehouse:5432/bank",
        f"postgresql://analyst:hunter2{'x' * 80}@warehouse/bank",
        "sc://cluster:443/;token=hunter2;use_ssl=true",
        "wasbs://container/events.csv?sv=1&sig=hunter2",
    ],
)
def test_input_error_redacts_credentials(url):
    for config in ({"sources": {"s": url}}, {"sources": {"s": {"path": url}}}, url):
        with pytest.raises(InputError) as error_info:
            load_config(config)
        assert "hunter2" not in str(error_info.value)


def test_input_error_retains_ports_and_variable_references():
    message = "postgresql://analyst:${PASSWORD}@warehouse:5432/bank?token=${TOKEN}: see http://localhost:8000"
    assert str(InputError(message)) == message
