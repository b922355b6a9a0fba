import runpy
from pathlib import Path


def test_the_page_of_trls_options_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).with_name("trl_options_page.py")))
    assert script["PAGE"].read_text() == script["page"]()
