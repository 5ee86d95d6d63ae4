"""The files and folders under a prefix."""

from __future__ import annotations

from typing import Any

from dist_ckpt.storage.retries import Contact
from dist_ckpt.storage.s3.client import Client

_FEW_FOLDERS = 6  # so few are not worth a look for empty ones
_LAST_CHARACTER = "\U0010ffff"


class Listing:
    """After a failure, another try goes on from the page that failed."""

    def __init__(self, prefix: str, contact: Contact) -> None:
        self.files: dict[str, int] = {}
        self.folders: dict[str, None] = {}
        self._prefix, self._contact = prefix, contact
        self._position: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return [*self.files, *self.folders]

    async def by_folder(self, client: Client) -> None:
        async for page in client.pages(Prefix=self._prefix, Delimiter="/", **self._position):
            self._add(page)

    async def by_key(self, client: Client) -> None:
        """Finds only the folders that hold a file. It skips the rest of a folder, so each costs at most one page."""
        while True:
            seen = set(self.folders)
            async for page in client.pages(Prefix=self._prefix, **self._position):
                last = self._add(page)
                if page.get("IsTruncated") and last and last not in seen:
                    self._position = {"StartAfter": f"{self._prefix}{last}/{_LAST_CHARACTER}"}
                    break
            else:
                return

    async def shows_empty_folders(self, client: Client) -> bool:
        """Judged by a sample, which can miss them only while they are not many more than the others."""
        folders = list(self.folders)
        if len(folders) <= _FEW_FOLDERS:
            return False
        middle = len(folders) // 2
        for name in (folders[middle], folders[middle - 1], folders[middle // 2], folders[middle + middle // 2]):
            path = self._prefix + name
            if await client.first_key(f"{path}/") is None:
                async for page in client.pages(Prefix=path, Delimiter="/"):  # or it has been deleted just now
                    if {"Prefix": f"{path}/"} in page.get("CommonPrefixes", ()):
                        return True
        return False

    def _add(self, page: dict[str, Any]) -> str:
        """Returns the folder of the page's last key, if that is in one."""
        self._contact.note_success()
        folder = ""
        for item in page.get("Contents", ()):
            name, is_folder, _ = item["Key"][len(self._prefix) :].partition("/")
            folder = name if is_folder else ""
            if folder:
                self.folders[folder] = None
            elif name:  # the other is a marker for the folder itself
                self.files[name] = item["Size"]
        self.folders.update((item["Prefix"][len(self._prefix) : -1], None) for item in page.get("CommonPrefixes", ()))
        if page.get("IsTruncated"):
            if not page.get("NextContinuationToken"):
                raise ValueError("the server cut a listing short, and does not say how to go on")
            self._position = {"ContinuationToken": page["NextContinuationToken"]}
        return folder
