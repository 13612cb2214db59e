"""Base64 in its spellings, and fetching from an https server of the test's own."""

import base64
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from handlers.cli.options import options_for_model
from utilities.errors import LoadError
from utilities.media import sources
from utilities.media.sources import ImageError, ImageSource, SourceReader
from utilities.settings import Settings

CONTENT = bytes(range(256))


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, action, argument = self.path.split("/", 2)
        if action == "drip":  # the argument is how the reply begins
            self.wfile.write(unquote(argument).encode())
            with suppress(OSError):
                while not threading.Event().wait(0.02):
                    self.wfile.write(b"z")
            return
        self.send_response({"file": 200, "to": 302, "loop": 307}.get(action, 404))
        self.send_header("Location", self.path if action == "loop" else unquote(argument))
        self.end_headers()
        self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificate", folder / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.certificate, server.host = folder / "certificate", f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(running_server.certificate))
    running_server.paths = []
    return running_server


def read(value, *hosts):
    settings = Settings.from_properties({"allowed_media_domains": hosts})
    return SourceReader(settings.allowed_media_domains).read(ImageSource(value))


def test_base64_is_read_as_people_write_it(monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 16)
    plain, in_lines = base64.b64encode(CONTENT).decode(), base64.encodebytes(CONTENT).decode()
    for text in (plain, plain.rstrip("="), in_lines.replace("\n", "\r\n"), base64.urlsafe_b64encode(CONTENT).decode()):
        for prefix in ("", "data:image/jpg;base64,", "DATA:;charset=utf-8;base64,"):
            assert read(prefix + text) == CONTENT
    for text in (f"data:image/png;base64,{plain.encode()}", plain.replace("+", "%2B"), "data:image/png", "é"):
        with pytest.raises(ImageError, match="should be base64"):
            read(text)


def test_only_a_path_object_names_a_file(tmp_path):
    file = tmp_path / "photo.png"
    file.write_bytes(CONTENT)
    assert read(file) == CONTENT
    for text in (str(file), file.as_uri()):
        with pytest.raises(ImageError, match="data:"):
            read(text)


def test_an_allowed_host_is_fetched_from_and_may_redirect_to_itself(server):
    assert read(f"https://{server.host}/to//file/a b.png#top", server.host) == CONTENT
    assert read(f"https://{server.host}/file/é?key=%2B", server.host) == CONTENT
    assert server.paths == ["/to//file/a%20b.png", "/file/a%20b.png", "/file/%C3%A9?key=%2B"]


def test_no_other_url_is_fetched(server):
    other = f"localhost:{server.server_port}"  # the same server under a name that is not allowed
    urls = [f"http://{server.host}/file/", f"https://{other}/file/", f"https://{server.host}@{other}/file/"]
    for url in urls:
        with pytest.raises(ImageError, match=r"^is at .*option\.allowed_media_domains"):
            read(url, server.host)
        with pytest.raises(ImageError, match=r"^is redirected to .*option\.allowed_media_domains"):
            read(f"https://{server.host}/to/{url}", server.host)
    for hosts in ([], ["127.0.0.1"]):  # by default, and on a port that is not named
        with pytest.raises(ImageError, match=r"option\.allowed_media_domains"):
            read(f"https://{server.host}/file/", *hosts)
    assert server.paths == [f"/to/{url}" for url in urls]


def test_a_fetch_that_fails_says_why(server, monkeypatch):
    for path, message in (("missing/", "status 404"), ("loop/", "more than 3 times")):
        with pytest.raises(ImageError, match=message):
            read(f"https://{server.host}/{path}", server.host)
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ImageError, match="certificate verify failed"):
        read(f"https://{server.host}/file/", server.host)


def test_a_requests_fetches_share_a_limit_on_their_size(server, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FETCHED_BYTES", 300)
    reader, source = SourceReader([server.host]), ImageSource(f"https://{server.host}/file/")
    assert reader.read(source) == CONTENT
    with pytest.raises(ImageError, match="limit of 300 bytes"):
        reader.read(source)


@pytest.mark.parametrize("start", ["HTTP/1.0 200 OK%0AEndless:", "HTTP/1.0 200 OK%0A%0A"])
def test_a_reply_that_never_ends_is_cut(server, monkeypatch, start):
    monkeypatch.setattr(sources, "MAX_FETCH_SECONDS", 0.3)
    with pytest.raises(ImageError, match=r"within the limit of 0\.3 s"):
        read(f"https://{server.host}/drip/{start}", server.host)


def test_only_the_operator_names_hosts(tmp_path):
    (tmp_path / "serving.properties").write_text("option.allowed_media_domains=a.invalid\noption.max_image_pixels=9")
    assert options_for_model(str(tmp_path), []).keys() == {"model_id", "max_image_pixels"}
    assert "allowed_media_domains" not in options_for_model(str(tmp_path), ["trust_remote_code=true"])
    with pytest.raises(LoadError, match="no scheme, path or wildcard"):
        Settings.from_properties({"allowed_media_domains": "*.invalid"})
