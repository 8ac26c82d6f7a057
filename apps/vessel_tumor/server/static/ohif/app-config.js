// OHIF's settings. It imports the extension and the mode from their addresses.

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
  defaultDataSourceName: "archive",
  dataSources: [
    {
      sourceName: "archive",
      namespace: "@ohif/extension-default.dataSourcesModule.dicomweb",
      configuration: {
        qidoRoot: "/proxy/dicom/qido",
        wadoRoot: "/proxy/dicom/wado",
        imageRendering: "wadors",
        thumbnailRendering: "wadors",
        qidoSupportsIncludeField: true,
        supportsWildcard: true,
      },
    },
  ],
};

// The stock MONAI Label panel looks for its server here, and otherwise on port 8000.
document.cookie = `MONAILABEL_SERVER_URL=${encodeURIComponent(`${location.origin}/`)}; path=/ohif; samesite=strict`;
