from typing import Any, cast

from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from billing.models import UsageImport
from billing.tables import dates, numbers
from billing.usage_import import imports, previews
from billing.usage_import.sheet import MOST_ROWS, read_sheet
from core.access import Can
from core.api.base import Money, Resource, Serializer, Strict, TeamName
from core.api.parsers import PARSERS
from core.models import User


class UsageFileOptions(Strict):
    preview = serializers.BooleanField(required=False, help_text="Only say what would be saved.")
    date_order = serializers.ChoiceField(list(dates.ORDERS), required=False, allow_blank=True)
    decimal_mark = serializers.ChoiceField(list(numbers.MARKS), required=False, allow_blank=True)


class UsageFile(UsageFileOptions):
    file = serializers.FileField(help_text=f"CSV or xlsx, with at most {MOST_ROWS:,} rows.")


class UsageRowSerializer(serializers.Serializer[Any]):
    row = serializers.IntegerField()
    gpu_type = serializers.CharField(source="entry.gpu_type")
    hours = Money(source="entry.hours")
    cost_per_hour = Money(source="entry.cost_per_hour")
    purpose = serializers.CharField(source="entry.purpose")
    team = TeamName(source="entry.team", read_only=True, allow_null=True)
    ended_at = serializers.DateTimeField(source="entry.ended_at")
    cost = Money(source="entry.cost")
    already_imported = serializers.BooleanField(help_text="It is left out.")


class UsageProblemSerializer(serializers.Serializer[Any]):
    row = serializers.IntegerField(allow_null=True)
    column, message = serializers.CharField(), serializers.CharField()


class UsageTotalSerializer(serializers.Serializer[Any]):
    month = serializers.DateField(format="%Y-%m")
    team, cost = serializers.CharField(), Money()


class UsagePreviewSerializer(serializers.Serializer[Any]):
    id = serializers.SerializerMethodField(help_text="Of the import, if anything was saved.")
    new = serializers.SerializerMethodField(help_text="How many entries it adds.")
    already_imported = serializers.IntegerField()
    cost = Money(help_text="Of the new entries, like `totals`.")
    totals = UsageTotalSerializer(many=True)
    problems = UsageProblemSerializer(many=True)
    new_purposes = serializers.ListField(child=serializers.CharField())
    ignored_columns = serializers.ListField(child=serializers.CharField(), source="sheet.ignored")
    rows = UsageRowSerializer(many=True)

    def get_id(self, preview: previews.Preview) -> int | None:
        return self.context["imported"].pk if self.context["imported"] else None

    def get_new(self, preview: previews.Preview) -> int:
        return len(preview.new)


class ImportUsage(APIView):
    to_read = to_write = Can.MANAGE_MONEY
    parser_classes = PARSERS

    @extend_schema(
        request={"multipart/form-data": UsageFile},
        responses=dict.fromkeys([200, 201, 400], UsagePreviewSerializer),
    )
    def post(self, request: Request) -> Response:
        """Saves all the new rows (201), or none if any has a problem (400)."""
        # The options may be in the address too, so that ?preview=true never saves by surprise.
        asked, in_address = (
            UsageFile(data=request.data),
            UsageFileOptions(data=request.query_params),
        )
        asked.is_valid(raise_exception=True)
        in_address.is_valid(raise_exception=True)
        options = {**in_address.validated_data, **asked.validated_data}
        only_preview = options.pop("preview", False) or in_address.validated_data.get("preview")
        file = options.pop("file")
        preview = previews.preview(read_sheet(file, file.name), **options)
        imported = None
        if not only_preview and not preview.problems:
            imported = imports.save(preview, actor=cast(User, request.user))
        answer = UsagePreviewSerializer(preview, context={"imported": imported}).data
        if preview.problems and not only_preview:
            return Response({"detail": imports.HAS_PROBLEMS, **answer}, 400)
        return Response(answer, 201 if imported else 200)


class UsageImportSerializer(Serializer):
    class Meta:
        model = UsageImport
        fields = ["id", "name", "rows", "cost", "imported_by", "imported_at"]


class UsageImports(mixins.DestroyModelMixin, Resource):
    """Deleting an import deletes its entries."""

    queryset = UsageImport.objects.all()
    serializer_class = UsageImportSerializer
    to_read, to_write = Can.READ, Can.MANAGE_MONEY

    def perform_destroy(self, instance: UsageImport) -> None:
        imports.undo(instance, actor=self.actor)
