"""Form bodies and their headers."""

URLENCODED = {"content-type": "application/x-www-form-urlencoded"}
MULTIPART = {"content-type": 'Multipart/Form-Data; boundary="edge"'}


def multipart(*pairs):
    frame = b'--edge\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    parts = [frame % (n, b'; filename="a;name=b"' * (n == b"file"), value) for n, value in pairs]
    return b"".join(parts) + b"--edge--\r\n"
