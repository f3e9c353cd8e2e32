import shutil
import ssl
import subprocess

import pytest

from gpuledger_agent import config
from gpuledger_agent.errors import EXIT_FAILED, EXIT_FINAL
from tests.agent.harness import Server, eventually
from tests.support.needs import need


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--server", "ledger.example"], "--server: is not a usable address: it needs http://"),
        (["--server", "http://ledger.example:http"], "--server: is not a usable address: Port"),
        (["--server", "http://ledger..example"], "--server: is not a usable address"),
        (["--server", "http://me:pw@ledger.example"], "--server: must have no user name"),
        (["--interval", "0"], "--interval: must be from 0.05 to 300"),
        (["--interval", "nan"], "--interval: must be from"),
        (["--send-every", "soon"], "--send-every: invalid number"),
        (["--spool-mb", "-1"], "--spool-mb: must be from"),
        (["--name", " "], "--name: must have 1 to 200"),
        (["--token", "two\nlines"], "the token has spaces"),
        (["--server", "http://ledger.example", "--allow-runs"], "--allow-runs needs an https://"),
        (["--address", "10.0.0.5:29500"], "--address: must be a host name or an IP address"),
        (["--cloud", "gcp"], "--cloud: invalid choice"),
        (["--cloud", "aws"], "AWS_EC2_METADATA_DISABLED is true"),
    ],
)
def test_bad_input_is_refused_with_its_cause(flags, message, monkeypatch, capsys):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", raising=False)
    with pytest.raises(SystemExit) as ended:
        config.parse(["--server", "http://127.0.0.1:9", *flags])
    assert ended.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("server", "flags", "allowed"),
    [
        ("https://ledger.example", ["--allow-runs"], True),
        ("http://localhost:9", ["--allow-runs"], True),
        ("http://ledger.example", ["--allow-runs", "--allow-runs-over-http"], True),
        ("http://ledger.example", ["--allow-runs-over-http"], False),
    ],
)
def test_runs_are_allowed_over_https_on_loopback_or_by_choice(server, flags, allowed):
    assert config.parse(["--server", server, *flags]).allow_runs == allowed


def test_a_first_start_without_a_token_says_how_to_get_one(start):
    agent = start(token=None)
    assert agent.status() == EXIT_FINAL
    assert "GPULEDGER_TOKEN" in agent.log


def test_an_unusable_state_directory_is_named(start, state_dir):
    state_dir.touch()
    agent = start()
    assert agent.status() == EXIT_FAILED
    assert f"Cannot use the state directory {state_dir}" in agent.log


def test_a_second_agent_on_one_state_directory_is_refused(start, server):
    start()
    server.report()
    second = start()
    assert second.status() == EXIT_FAILED
    assert "Another agent is already using" in second.log


def test_a_remote_server_is_reached_through_the_configured_proxy(start, elsewhere):
    start("--server", "http://ledger.invalid", env={"http_proxy": elsewhere.url})
    path, _ = eventually(lambda: elsewhere.requests)[0]
    assert path == "http://ledger.invalid/api/v1/agent/enroll/"


def test_https_works_only_with_a_trusted_certificate(start, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = [need(shutil.which("openssl"), "openssl"), "req", "-x509", "-nodes", "-days", "2"]
    command += ["-newkey", "rsa:2048", "-subj", "/CN=test", "-keyout", key, "-out", certificate]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = Server(tls)
    try:
        wary = start("--server", server.url)
        eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in wary.log)
        wary.stop()
        assert server.requests == []

        start("--server", server.url, env={"SSL_CERT_FILE": str(certificate)})
        assert server.report().gpus
    finally:
        server.close()
