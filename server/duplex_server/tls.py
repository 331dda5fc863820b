"""The certificate for `--ssl`."""

import contextlib
import datetime
import ipaddress
import socket
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from duplex.errors import DuplexError

VALID_DAYS = 825  # the most that Apple's systems accept


def certificate_in(folder: Path, host: str) -> tuple[Path, Path]:
    """cert.pem and key.pem. If the folder has neither, a self-signed pair is made there."""
    certificate, key = folder / "cert.pem", folder / "key.pem"
    try:
        if not certificate.exists() and not key.exists():
            folder.mkdir(parents=True, exist_ok=True)
            _generate(certificate, key, host)
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise DuplexError(
            "invalid_certificate",
            f"Cannot use {certificate} with {key} ({error.strerror}). Give a matching pair, or an empty folder.",
        ) from None
    return certificate, key


def _generate(certificate: Path, key: Path, host: str) -> None:
    names: list[x509.GeneralName] = []
    for name in dict.fromkeys(("localhost", "127.0.0.1", "::1", socket.gethostname(), host)):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(name)))
        except ValueError:
            with contextlib.suppress(ValueError):  # not ASCII
                names.append(x509.DNSName(name))
    secret, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Duplex")])
    start, end = now - datetime.timedelta(days=1), now + datetime.timedelta(days=VALID_DAYS - 1)
    builder = x509.CertificateBuilder(subject, subject, secret.public_key(), x509.random_serial_number(), start, end)
    builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)

    pem = serialization.Encoding.PEM
    key.touch(mode=0o600)
    key.write_bytes(secret.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    certificate.write_bytes(builder.sign(secret, hashes.SHA256()).public_bytes(pem))
