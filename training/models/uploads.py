from django.db import models
from django.utils import timezone

from core.models import User


class CodeUploadManager(models.Manager["CodeUpload"]):
    def get_queryset(self) -> models.QuerySet["CodeUpload"]:
        return super().get_queryset().defer("archive")


class CodeUpload(models.Model):
    """A folder as a tar.gz. It is in the database, so that every web process can serve it."""

    uploaded_by = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    uploaded_at = models.DateTimeField(default=timezone.now)
    sha256 = models.CharField(max_length=64, db_index=True)
    size = models.PositiveIntegerField(help_text="Bytes, packed.")
    files = models.PositiveIntegerField()
    archive = models.BinaryField()

    objects = CodeUploadManager()

    class Meta:
        ordering = ["-id"]
        base_manager_name = "objects"

    def __str__(self) -> str:
        return f"{self.files:,} file{'' if self.files == 1 else 's'} ({self.sha256[:8]})"
