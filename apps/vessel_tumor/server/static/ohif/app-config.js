// OHIF's settings. It imports the extension and the mode from their addresses. The server defines `hasArchive`.

const dataSource = (sourceName, configuration) => ({
  sourceName,
  namespace: "@ohif/extension-default.dataSourcesModule.dicomweb",
  configuration: { imageRendering: "wadors", thumbnailRendering: "wadors", ...configuration },
});

window.config = {
  routerBasename: "/ohif/",
  showStudyList: true,
  showLoadingIndicator: true,
  showCPUFallbackMessage: true,
  strictZSpacingForVolumeViewport: true,
  // The panel carries the same warning, and covers no part of the scan.
  investigationalUseDialog: { option: "never" },
  extensions: ["/ohif/extension.js"],
  modes: ["/ohif/mode.js"],
  defaultDataSourceName: hasArchive ? "archive" : "cases",
  dataSources: [
    dataSource("archive", {
      qidoRoot: "/proxy/dicom/qido",
      wadoRoot: "/proxy/dicom/wado",
      qidoSupportsIncludeField: true,
      supportsWildcard: true,
    }),
    // The server's own: a folder's cases, and any case's registered sequences.
    dataSource("cases", { qidoRoot: "/ohif/dicomweb", wadoRoot: "/ohif/dicomweb" }),
  ],
};

// The stock MONAI Label panel looks for its server here, and otherwise on port 8000.
document.cookie = `MONAILABEL_SERVER_URL=${encodeURIComponent(`${location.origin}/`)}; path=/ohif; samesite=strict`;
