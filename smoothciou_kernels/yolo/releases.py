"""What the scanner knows of Ultralytics' source."""

from .._adapters.scanner import Library

# The tested releases, with the digests of loss.py, tal.py, metrics.py and ops.py in utils/, and then of loss.py and
# ops.py in models/utils/.
KNOWN_RELEASES = {
    "8.3.253": (
        *("t-z7qkvqF8OtuRHr", "iabLTij-MVyKxrkw", "SpyMGnuRwwmorJqS", "nWvTLJSBeW_XrxCy"),
        *("9CcqRXDj5-I-7eZu", "z-Ebjv_k14bWOoP6"),
    ),
    "8.4.190": (
        *("ewznRreiC8d3yFe7", "wBaFpX8a3RITm-Wl", "vowk031l-jSChhFM", "exXNmAq71XiovpFm"),
        *("5fQzcgPrtodhQmB2", "QENKtqlQPila6xm9"),
    ),
}
# The digest of each version of the box term's functions, in ten releases from 8.3.200 to 8.4.190.
_BOX_FUNCTIONS = {
    *("pQmTEZlLsJvObpOh", "oc1OFbPTs2Ah1tMb", "skLW6OVQVpEIRQwn", "XpDD5YWK0RZgoLuN"),  # BboxLoss.forward
    *("y_yRFkp36rIIieSH", "Jx92hfWlzhHPYCn0"),  # bbox_iou
    *("iCW2IfSn6tqOYfDy", "h5oo363WOrL22JwH"),  # bbox2dist
    # Of OBB models, only those of the two tested releases.
    *("IP_DWar1YQ7kqN3d", "ktI9Nzl7UMkod1wz"),  # RotatedBboxLoss.forward
    *("NmwsJVNQJRF1TQej", "j3JoyLacD_u3rmvq"),  # probiou
    *("7fZ6w7gMl0DSPxUn", "pWSt6XaNQfFZQUu5"),  # _get_covariance_matrix
    "rxz3jTuClMa4-0N9",  # rbox2dist
}
ULTRALYTICS = Library("ultralytics", _BOX_FUNCTIONS, KNOWN_RELEASES, ["ultralytics-opencv-headless"])
